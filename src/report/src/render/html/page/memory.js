// Memory over time: a chart for each GPU of one node. All share one range of time, and like GPUs one scale.

const WHOLE = [0, Math.max(report.seconds, 0.001) * 1.01];

let charts = [];
let range = WHOLE;
/** The moment that a link, a key or a tap last pointed to. */
let chosenMoment = null;
/** The GPU of the rank that was looked up. Its chart comes first. */
let chosenGpu = null;

/** The time that a node was at work. The imports and downloads before its first context are left out. */
function busyRange(node) {
  const gpus = report.nodes[node].gpus.map((gpu) => report.gpus[gpu]);
  const opened = gpus.flatMap((gpu) => gpu.marks).filter((mark) => ["context", "stray-context"].includes(mark.kind));
  const from = opened.length ? Math.min(...opened.map((mark) => mark.at / 1e6)) : 0;
  const to = report.nodes[node].until / 1e6;
  const margin = Math.max(0.03 * (to - from), 0.001);
  return [Math.max(0, from - margin), Math.min(WHOLE[1], to + margin)];
}

/** Where zooming leads: the chosen moment, a finding's or a peak, whichever is first to be in view. */
function interest(gpu) {
  const shown = charts.filter((each) => gpu == null || each.index === gpu);
  const findings = report.findings.filter((finding) => finding.at != null && shown.some((each) => each.index === finding.gpu));
  const moments = [chosenMoment, ...findings.map(momentOf), ...shown.map((each) => each.peak)];
  return moments.find((at) => at != null && at >= range[0] && at <= range[1]) ?? (range[0] + range[1]) / 2;
}

function zoom(from, to) {
  const span = Math.min(WHOLE[1], Math.max(to - from, 1e-5));
  const start = Math.min(Math.max(0, (from + to - span) / 2), WHOLE[1] - span);
  range = [start, start + span];
  for (const chart of charts) chart.plot.setScale("x", { min: range[0], max: range[1] });
  document.getElementById("range").textContent = `${clock(range[0], span / 100)} to ${clock(Math.min(range[1], report.seconds), span / 100)}`;
}

function zoomBy(factor, centre = interest()) {
  zoom(centre - (centre - range[0]) * factor, centre + (range[1] - centre) * factor);
}

const chartCards = el("div.cards");
/** For a GPU: the band that its chart shows alone. */
const aloneOn = new Map();
let upToCapacity = false;

function showAlone(gpu, band) {
  if (aloneOn.get(gpu) === band) aloneOn.delete(gpu);
  else aloneOn.set(gpu, band);
  drawCharts(shownNode);
  document.querySelectorAll(`#gpu-${gpu} .legend button`)[band].focus({ preventScroll: true });
}

/** The top of the scale for GPUs of one size: their capacity, unless that would leave the charts mostly empty. */
function scaleTop(gpus) {
  const capacity = gpus[0].total ?? 0;
  const highest = largest(gpus.map((gpu) => levelsOf(gpu).highest));
  const refused = gpus.some((gpu) => gpu.marks.some((mark) => ["refusal", "context-failed"].includes(mark.kind)));
  return upToCapacity || refused || highest > 0.7 * capacity ? Math.max(capacity, highest) : highest;
}

function drawCharts(node) {
  const all = report.nodes[node].gpus.filter((gpu) => report.gpus[gpu].bands.length > 0 || report.gpus[gpu].others.length > 0);
  const lead = all.includes(chosenGpu) ? chosenGpu : report.findings.find((finding) => all.includes(finding.gpu) && finding.severity !== "note")?.gpu;
  const gpus = lead == null ? all : [lead, ...all.filter((gpu) => gpu !== lead)];
  const odd = (gpus.length - (lead != null)) % 2 ? gpus.at(-1) : null;
  const cards = gpus.map((gpu) => el(`div.card.chart${gpu === lead || gpu === odd ? ".wide" : ""}`, { id: `gpu-${gpu}`, "aria-current": gpu === chosenGpu || null }));
  const sizes = new Set(gpus.map((gpu) => report.gpus[gpu].total));
  const tops = new Map([...sizes].map((bytes) => [bytes, scaleTop(gpus.map((gpu) => report.gpus[gpu]).filter((gpu) => gpu.total === bytes))]));
  // The page must not shrink meanwhile, or it would scroll.
  chartCards.style.minHeight = `${chartCards.offsetHeight}px`;
  for (const old of charts) old.plot.destroy();
  fill(chartCards, cards.length ? cards : el("div.card.soft", "No process held memory on a GPU of this node."));
  charts = gpus.map((gpu, at) => {
    const alone = aloneOn.get(gpu);
    const levels = levelsOf(report.gpus[gpu], alone);
    return chart(cards[at], gpu, levels, alone == null ? tops.get(report.gpus[gpu].total) : levels.highest, alone);
  });
  chartCards.style.minHeight = "";
  zoom(...range);
}

/** Goes to a finding's moment in its GPU's chart. What grows is shown from there to the end. */
function showMoment(finding) {
  const found = charts.find((each) => each.index === finding.gpu);
  const seconds = momentOf(finding);
  const [from, to] = busyRange(shownNode);
  const reach = (to - from) / 4;
  if (finding.goes_on) zoom(seconds - reach / 8, to);
  else zoom(seconds - reach, seconds + reach);
  (found?.holder ?? chartCards).scrollIntoView({ block: "center" });
  found?.holder.focus({ preventScroll: true });
  found?.point(seconds);
}

function memorySection() {
  new ResizeObserver(() => {
    for (const { plot, holder } of charts) {
      if (plot.width !== holder.clientWidth) plot.setSize({ width: holder.clientWidth, height: plot.height });
    }
  }).observe(chartCards);
  const divided = report.gpus.some((gpu) => gpu.bands.some((band) => band.part === "tensors"));
  const memory = section("memory", "Memory over time", null, chartCards,
    el("p.soft.small.hint", "Drag to zoom, and choose a band in a legend to see it alone. In a chart: ← → step, + − zoom, P finds the peak, 0 shows all.",
      divided && " Tensors are drawn at their highest between two samples, and the cache is what that leaves (inferred)."));
  const rescale = (event) => {
    upToCapacity = event.target.checked;
    drawCharts(shownNode);
  };
  memory.firstChild.append(el("span.push.soft.small", { id: "range" }), el("span.row",
    el("button", { onclick: () => zoomBy(0.5), "aria-label": "Zoom in" }, "+"),
    el("button", { onclick: () => zoomBy(2), "aria-label": "Zoom out" }, "−"),
    el("button", { onclick: () => zoom(...WHOLE) }, "Whole run"),
    el("label.small", el("input", { type: "checkbox", onchange: rescale }), " Always up to capacity")));
  return memory;
}
