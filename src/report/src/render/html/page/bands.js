// What a GPU's chart draws: its bands, its marks, its capacity, and others' memory at a refusal.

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
// Each of eight shades has strokes of its own, so that bands differ without colour. The last are for libraries.
const STROKES = ["", "M-1 9L9-1M-1 1L1-1M7 9L9 7", "M-1-1L9 9M7-1L9 1M-1 7L1 9", "M0 4H8", "M4 0V8", "M3 4H5", "M0 0L8 8M8 0L0 8", "M0 4H8M4 0V8", "M2 0V8M6 0V8"];

/** A band's part of its process's memory, or of all contexts: how it is named, and how strong its colour is. */
const PARTS = {
  "whole": ["", 0.85],
  "stray": [" (stray)", 0.85],
  "stray-context": [" stray context (estimated)", 0.35, 6],
  "tensors": [" tensors", 0.85],
  "cache": [" unused cache", 0.25],
  "other": [" libraries and other", 0.5, 8],
  "contexts": ["contexts (estimated)", 0.35, 5],
  "stray-contexts": ["stray contexts (estimated)", 0.35, 6],
};

const bandName = (band) => band.label ?? (report.processes[band.process]?.label ?? "") + PARTS[band.part][0];
const bandColour = (band) => token(band.process != null ? `--c${shadeOf(band.process) % 8}` : band.part === "stray-contexts" ? "--c1" : "--rest");

function tile(band, side, scale) {
  const [, strength, pattern] = PARTS[band.part ?? "whole"];
  const canvas = el("canvas.swatch", { width: side * scale, height: side * scale });
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.fillStyle = token("--card");
  pen.fillRect(0, 0, side, side);
  pen.fillStyle = bandColour(band);
  pen.globalAlpha = strength;
  pen.fillRect(0, 0, side, side);
  pen.globalAlpha = pattern ? 0.9 : 0.55;
  pen.strokeStyle = pattern ? bandColour(band) : token("--card");
  const strokes = STROKES[pattern ?? (band.process != null ? shadeOf(band.process) % 8 : 5)];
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

/** A GPU's figures at each of its times. `tops` are the upper edges of its bands, or of the one at `alone`. */
function levelsOf(gpu, alone) {
  const times = runningSums(gpu.times).map((micros) => micros / 1e6);
  const values = gpu.bands.map((band) => runningSums(band.steps));
  const drawn = alone == null ? [...values.keys()] : [alone];
  const tops = [];
  for (const band of drawn) tops.push(values[band].map((bytes, at) => bytes + (tops.at(-1)?.[at] ?? 0)));
  const totals = times.map((_, at) => total(values, (band) => band[at]));
  const stepAt = (seconds) => Math.max(0, times.findLastIndex((time) => time <= seconds));
  const others = alone != null ? [] : gpu.others.map(({ at, rows }) => ({ seconds: at / 1e6, rows, base: totals[stepAt(at / 1e6)] }));
  const highest = largest([...(tops.at(-1) ?? []), ...others.map(({ base, rows }) => base + total(rows))], 1024);
  // The cache stays at its highest long after the tensors have, so where there are tensors they say when the peak was.
  const tensors = values.filter((_, band) => gpu.bands[band].part === "tensors");
  const levels = tensors.length ? times.map((_, at) => total(tensors, (band) => band[at])) : totals;
  return { times, values, drawn, tops, totals, stepAt, others, highest, peak: times[levels.indexOf(largest(levels))] };
}

/** When a finding happened, in seconds. The trace gives only the sample before a peak, so that is read off the chart. */
const momentOf = ({ gpu, at, at_peak: atPeak }) => (atPeak && report.gpus[gpu].bands.length ? levelsOf(report.gpus[gpu]).peak : at / 1e6);

function markText(mark) {
  const site = mark.stack == null ? null : report.stacks[mark.stack].site;
  return [report.processes[mark.process].label, MARKS[mark.kind][2], mark.bytes != null && size(mark.bytes), site && `at ${site}`]
    .filter(Boolean).join(" ");
}

const chartFont = () => `${12 * uPlot.pxRatio}px ${getComputedStyle(document.body).fontFamily}`;

/** Memory outside the job's traces is known only at a refusal, so it fades to both sides of one. */
function drawOthers(plot, others) {
  const { ctx: pen, bbox: box } = plot;
  const scale = uPlot.pxRatio;
  for (const { seconds, rows, base } of others) {
    const x = plot.valToPos(seconds, "x", true);
    const reach = Math.max(box.width / 3, 200 * scale);
    if (x < box.left - 1 || x > box.left + box.width + 1) continue;
    pen.save();
    pen.beginPath();
    pen.rect(box.left, box.top, box.width, box.height);
    pen.clip();
    const fade = pen.createLinearGradient(x - reach, 0, x + reach, 0);
    ["00", "60", "90", "60", "00"].forEach((alpha, at) => fade.addColorStop(at / 4, token("--outside") + alpha));
    pen.font = chartFont();
    pen.textBaseline = "middle";
    const onLeft = x > box.left + box.width / 2;
    pen.textAlign = onLeft ? "right" : "left";
    let below = base;
    for (const row of rows) {
      const [bottom, top] = [below, (below += row.bytes)].map((bytes) => plot.valToPos(bytes, "y", true));
      pen.fillStyle = fade;
      pen.fillRect(x - reach, top, 2 * reach, Math.max(bottom - top - scale, scale));
      pen.fillStyle = token("--ink");
      const lines = [row.label, `${size(row.bytes)} at the refusal`];
      if (bottom - top > 34 * scale) lines.forEach((line, at) => pen.fillText(line, x + (onLeft ? -8 : 8) * scale, (top + bottom) / 2 + (at - 0.5) * 16 * scale));
    }
    pen.restore();
  }
}

function drawOverlay(plot, gpu) {
  const { ctx: pen, bbox: box } = plot;
  const scale = uPlot.pxRatio;
  const line = (x0, y0, x1, y1) => { pen.beginPath(); pen.moveTo(x0, y0); pen.lineTo(x1, y1); pen.stroke(); };
  pen.save();
  pen.lineWidth = scale;
  pen.textBaseline = "bottom";
  pen.textAlign = "left";
  pen.font = chartFont();
  if (gpu.total <= plot.scales.y.max) {
    const y = plot.valToPos(gpu.total, "y", true);
    pen.strokeStyle = pen.fillStyle = token("--ink");
    pen.setLineDash([6 * scale, 4 * scale]);
    line(box.left, y, box.left + box.width, y);
    pen.fillText(`capacity ${gpu.capacity}`, box.left + 4 * scale, y - 3 * scale);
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
