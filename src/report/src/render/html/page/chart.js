// Memory over time: one stacked chart for each GPU. All charts share one range of time.

const MARKS = {
  "context": ["○", "--soft", "opened a context"],
  "stray-context": ["▲", "--warning", "opened a stray context"],
  "context-closed": ["◌", "--soft", "closed a context"],
  "context-failed": ["✕", "--error", "could not open a context"],
  "refusal": ["✕", "--error", "was refused"],
  "fork-failed": ["✕", "--error", "could not fork"],
  "exit": ["□", "--soft", "exited"],
  "killed": ["■", "--error", "was killed"],
};
// Each shade has strokes of its own, so that bands differ without colour.
const STROKES = ["", "M-1 9L9-1M-1 1L1-1M7 9L9 7", "M-1-1L9 9M7-1L9 1M-1 7L1 9", "M0 4H8", "M4 0V8", "M3 4H5", "M0 0L8 8M8 0L0 8", "M0 4H8M4 0V8"];
const WHOLE = [0, Math.max(report.seconds, 0.001) * 1.01];

let charts = [];
// At first the charts leave out the imports and downloads that come before any context.
let range = [Math.max(0, report.busy_from - 0.03 * (report.seconds - report.busy_from)), WHOLE[1]];

function zoom(from, to) {
  const span = Math.min(WHOLE[1], Math.max(to - from, 1e-5));
  const start = Math.min(Math.max(0, (from + to - span) / 2), WHOLE[1] - span);
  range = [start, start + span];
  for (const chart of charts) chart.plot.setScale("x", { min: range[0], max: range[1] });
  document.getElementById("range").textContent = `${clock(range[0], span / 100)} to ${clock(Math.min(range[1], report.seconds), span / 100)}`;
}

function zoomBy(factor, centre = (range[0] + range[1]) / 2) {
  zoom(centre - (centre - range[0]) * factor, centre + (range[1] - centre) * factor);
}

const bandColour = (band) => token(band.process != null ? `--c${shadeOf(band.process) % 8}` : band.stray ? "--c1" : "--rest");

function tile(band, side, scale) {
  const canvas = el("canvas.swatch", { width: side * scale, height: side * scale });
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.fillStyle = bandColour(band);
  pen.globalAlpha = band.estimated ? 0.35 : 0.85;
  pen.fillRect(0, 0, side, side);
  pen.globalAlpha = band.estimated ? 0.9 : 0.55;
  pen.strokeStyle = band.estimated ? bandColour(band) : token("--card");
  const strokes = STROKES[band.process != null ? shadeOf(band.process) % 8 : band.stray ? 6 : 5];
  for (let x = 0; x < side; x += 8) for (let y = 0; y < side; y += 8) {
    pen.setTransform(scale, 0, 0, scale, x * scale, y * scale);
    pen.stroke(new Path2D(strokes));
  }
  return canvas;
}

function runningSums(differences) {
  let sum = 0;
  return differences.map((difference) => (sum += difference));
}

function markText(mark) {
  const site = mark.stack == null ? null : report.stacks[mark.stack].site;
  return [report.processes[mark.process].label, MARKS[mark.kind][2], mark.bytes != null && size(mark.bytes), site && `at ${site}`]
    .filter(Boolean).join(" ");
}

function drawOverlay(plot, gpu) {
  const { ctx: pen, bbox: box } = plot;
  const scale = uPlot.pxRatio;
  const line = (x0, y0, x1, y1) => { pen.beginPath(); pen.moveTo(x0, y0); pen.lineTo(x1, y1); pen.stroke(); };
  pen.save();
  pen.lineWidth = scale;
  pen.textBaseline = "bottom";
  pen.textAlign = "left";
  pen.font = `${12 * scale}px ${getComputedStyle(document.body).fontFamily}`;
  if (gpu.total != null) {
    const y = plot.valToPos(gpu.total, "y", true);
    pen.strokeStyle = pen.fillStyle = token("--ink");
    pen.setLineDash([6 * scale, 4 * scale]);
    line(box.left, y, box.left + box.width, y);
    pen.fillText(`capacity ${size(gpu.total)}`, box.left + 4 * scale, y - 3 * scale);
  }
  pen.textAlign = "center";
  // Of like marks that would overlap, the last stands for all.
  const drawn = {};
  for (const loud of [false, true]) for (const mark of gpu.marks.toReversed()) {
    const [sign, tone] = MARKS[mark.kind];
    const x = plot.valToPos(mark.at / 1e6, "x", true);
    if (loud === (tone === "--soft") || x < box.left - 1 || x > box.left + box.width + 1) continue;
    if (drawn[mark.kind] - x < 10 * scale) continue;
    drawn[mark.kind] = x;
    pen.strokeStyle = pen.fillStyle = token(tone);
    pen.setLineDash(tone === "--error" ? [] : [2 * scale, 3 * scale]);
    if (loud) line(x, box.top, x, box.top + box.height);
    pen.fillText(sign, x, box.top - scale);
  }
  pen.restore();
}

/** Draws a GPU's chart in `card`, which is on the page already. */
function chart(card, index, height) {
  const gpu = report.gpus[index];
  const times = runningSums(gpu.times).map((micros) => micros / 1e6);
  const values = gpu.bands.map((band) => runningSums(band.steps));
  const tops = [];
  for (const band of values) tops.push(band.map((bytes, at) => bytes + (tops.at(-1)?.[at] ?? 0)));
  const totals = tops.at(-1) ?? times.map(() => 0);
  // With room for the capacity's label.
  const ceiling = (1 + 20 / (height - 66)) * totals.reduce((most, bytes) => Math.max(most, bytes), gpu.total ?? 1024);
  const stepAt = (seconds) => Math.max(0, times.findLastIndex((time) => time <= seconds));
  const stops = [...new Set([...times, ...gpu.marks.map((mark) => mark.at / 1e6)])].sort((a, b) => a - b);
  const tip = el("div.tip", { hidden: "", role: "status" });
  const holder = el("div.plot", { tabindex: 0, role: "application", "aria-label":
    `Memory of ${gpu.label} over time. Arrows step through it, plus and minus zoom, zero shows the whole run.` });
  const kinds = [...new Set(gpu.marks.map((mark) => mark.kind))];
  fill(card,
    el("div.row", el("h3", gpu.label), el("span.soft.small", { title: gpu.uuid }, gpu.name), gpu.tone && badge(gpu.tone),
      el("span.push.small", el("span.soft", "peak allocated "), el("b", size(gpu.peak)))),
    holder, tip,
    el("div.legend", gpu.bands.map((band) => el("span", tile(band, 16, 2), band.label)),
      kinds.map((kind) => el("span.soft", el("span", { style: { color: `var(${MARKS[kind][1]})` } }, MARKS[kind][0]), ` ${kind.replace("-", " ")}`))));

  let now = null;
  // A moment that a link or a key chose stays until the pointer itself moves.
  let pinned = false;
  function describe(seconds, reach) {
    now = seconds;
    const step = stepAt(seconds);
    const left = plot.valToPos(seconds, "x") + plot.over.offsetLeft + holder.offsetLeft;
    const onLeft = left > card.clientWidth / 2;
    tip.style.left = onLeft ? "" : `${left + 16}px`;
    tip.style.right = onLeft ? `${card.clientWidth - left + 16}px` : "";
    const row = (label, bytes) => el("div.row", el("span", label), el("b.push", size(bytes)));
    fill(tip, el("div.soft", clock(seconds, (range[1] - range[0]) / 1000)),
      gpu.bands.map((band, at) => values[at][step] > 0 && row([tile(band, 16, 2), band.label], values[at][step])).reverse(),
      row("together", totals[step]),
      gpu.marks.filter((mark) => Math.abs(mark.at / 1e6 - seconds) <= reach).slice(0, 6)
        .map((mark) => el("div", `${MARKS[mark.kind][0]} ${markText(mark)}`)));
    tip.hidden = false;
  }

  /** A pixel can span many steps: the pointer takes the highest, so that it can find a peak. */
  function hover({ cursor }) {
    if (pinned) return;
    if (!(cursor.left >= 0)) return void (tip.hidden = true);
    const [from, at, to] = [-2, 0, 2].map((shift) => plot.posToVal(cursor.left + shift, "x"));
    let best = stepAt(at);
    for (let step = stepAt(from); step <= stepAt(to); step++) if (totals[step] > totals[best]) best = step;
    describe(best === stepAt(at) ? at : Math.max(from, times[best]), 2 * (to - from));
  }

  function point(seconds) {
    const span = range[1] - range[0];
    pinned = true;
    if (seconds < range[0] || seconds > range[1]) zoom(seconds - span / 2, seconds + span / 2);
    // A new scale takes effect in a microtask.
    queueMicrotask(() => {
      plot.setCursor({ left: plot.valToPos(seconds, "x"), top: 0 }, false);
      describe(seconds, 1e-7);
    });
  }

  const axis = { stroke: token("--soft"), font: `12px ${getComputedStyle(document.body).fontFamily}`, ticks: { show: false } };
  const lines = { stroke: token("--grid"), width: 1 };
  // The highest band is drawn first, and each lower one over it.
  const order = gpu.bands.map((_, at) => at).reverse();
  const plot = new uPlot({
    width: holder.clientWidth, height, padding: [18, 28, 0, 0], legend: { show: false },
    cursor: {
      y: false, points: { show: false }, drag: { setScale: false },
      bind: {
        dblclick: () => () => zoom(...WHOLE),
        mousemove: (_, __, follow) => (event) => {
          pinned &&= !event.movementX && !event.movementY;
          if (!pinned) follow(event);
        },
      },
    },
    scales: { x: { time: false, min: range[0], max: range[1] }, y: { range: [0, ceiling] } },
    axes: [
      { ...axis, size: 28, space: 90, grid: lines,
        incrs: [1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1].flatMap((unit) => [unit, 2 * unit, 5 * unit])
          .concat([10, 30, 60, 120, 300, 600, 1800], [1, 2, 4, 6, 12, 24, 48, 168, 720, 8760].map((hours) => hours * 3600)),
        values: (_, ticks, __, ___, step) => ticks.map((tick) => clock(tick, step)) },
      { ...axis, size: 68, space: 36, grid: lines, incrs: Array.from({ length: 52 }, (_, power) => 2 ** power),
        values: (_, ticks) => ticks.map((tick) => (tick ? size(tick) : "0")) },
    ],
    series: [{}, ...order.map((at) => ({
      paths: uPlot.paths.stepped({ align: 1 }), points: { show: false }, width: 1, stroke: bandColour(gpu.bands[at]),
      fill({ ctx: pen }) {
        const over = tile(gpu.bands[at], 8, Math.ceil(uPlot.pxRatio));
        const ground = over.getContext("2d");
        ground.globalAlpha = 1;
        ground.globalCompositeOperation = "destination-over";
        ground.fillStyle = token("--card");
        ground.fillRect(0, 0, 8, 8);
        return pen.createPattern(over, "repeat");
      },
    }))],
    hooks: {
      draw: [(drawn) => drawOverlay(drawn, gpu)],
      setCursor: [hover],
      setSelect: [({ select }) => {
        if (select.width > 3) zoom(plot.posToVal(select.left, "x"), plot.posToVal(select.left + select.width, "x"));
        plot.setSelect({ width: 0, height: 0 }, false);
      }],
    },
  }, [times, ...order.map((at) => tops[at])], holder);

  holder.addEventListener("blur", () => (tip.hidden = true));
  holder.addEventListener("keydown", (event) => {
    const at = now ?? range[0];
    const stride = event.shiftKey ? (range[1] - range[0]) / 10 : 0;
    const closer = () => { zoomBy(0.5, at); point(at); };
    const action = {
      ArrowRight: () => point(stops.find((stop) => stop > at + stride) ?? stops.at(-1)),
      ArrowLeft: () => point(stops.findLast((stop) => stop < at - stride) ?? stops[0]),
      Home: () => point(stops[0]),
      End: () => point(stops.at(-1)),
      p: () => point(times[totals.indexOf(totals.reduce((most, bytes) => Math.max(most, bytes)))]),
      "+": closer,
      "=": closer,
      "-": () => { zoomBy(2, at); point(at); },
      0: () => { zoom(...WHOLE); point(at); },
      Escape: () => (tip.hidden = true),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
  return { index, card, holder, plot, point };
}

function drawCharts(parent, node) {
  for (const old of charts) old.plot.destroy();
  const all = report.nodes[node].gpus.filter((gpu) => report.gpus[gpu].bands.length > 0);
  const lead = all.find((gpu) => gpu === report.findings[0]?.gpu && report.gpus[gpu].tone);
  const gpus = lead == null ? all : [lead, ...all.filter((gpu) => gpu !== lead)];
  const alone = (gpus.length - (lead != null)) % 2 ? gpus.at(-1) : null;
  const cards = gpus.map((gpu) => el(`div.card.chart${gpu === lead || gpu === alone ? ".wide" : ""}`, { id: `gpu-${gpu}` }));
  fill(parent, cards.length ? cards : el("div.card.soft", "No process held memory on a GPU of this node."));
  charts = gpus.map((gpu, at) => chart(cards[at], gpu, gpu === lead ? 300 : 190));
  zoom(...range);
}

function memorySection(parent) {
  new ResizeObserver(() => {
    for (const { plot, holder } of charts) {
      if (plot.width !== holder.clientWidth) plot.setSize({ width: holder.clientWidth, height: plot.height });
    }
  }).observe(parent);
  const memory = section("memory", "Memory over time", "Drag to zoom. In a chart: ← → step, + − zoom, P finds the peak, 0 shows all.", parent);
  memory.firstChild.append(el("span.push.soft.small", { id: "range" }),
    el("button", { onclick: () => zoomBy(0.5), "aria-label": "Zoom in" }, "+"),
    el("button", { onclick: () => zoomBy(2), "aria-label": "Zoom out" }, "−"),
    el("button", { onclick: () => zoom(...WHOLE) }, "Whole run"));
  return memory;
}
