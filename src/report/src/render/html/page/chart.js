// One GPU's chart, with its pointer, touch and keys.

const CHART_HEIGHT = 230;

function chartHeading(gpu, ceiling) {
  const figure = (label, bytes, text = size(bytes)) => el("span", el("span.soft", `${label} `), el("b", text));
  const peaks = gpu.tensors == null || size(gpu.tensors) === size(gpu.peak) ? [figure("peak allocated", gpu.peak)]
    : [figure("peak in tensors", gpu.tensors), figure("with cache and libraries", gpu.peak)];
  return el("div.row", el("h3", gpu.label), el("span.soft.small", { title: gpu.uuid }, gpu.name), gpu.tone && badge(gpu.tone),
    el("span.row.push.small.peaks", peaks, gpu.total > ceiling && figure("capacity", gpu.total, gpu.capacity)));
}

function chartLegend(index, alone) {
  const gpu = report.gpus[index];
  const kinds = [...new Set(gpu.marks.map((mark) => mark.kind))];
  return el("div.legend",
    gpu.bands.map((band, at) => el("button", {
      "aria-pressed": at === alone, title: at === alone ? "Show all bands" : "Show this band alone, at its own scale",
      onclick: () => showAlone(index, at),
    }, tile(band, 16, 2), bandName(band))),
    gpu.others.length > 0 && el("span", el("span.part.key.solid", { style: { "--fill": "var(--outside)" } }), "others, known at the refusal only"),
    kinds.map((kind) => el("span.soft", el("span", { style: { color: `var(${MARKS[kind][1]})` } }, MARKS[kind][0]), ` ${kind.replace("-", " ")}`)));
}

/** uPlot follows only a mouse. A finger that moves sideways selects, and one that stays points. */
function followTouch(plot, point) {
  let start = null;
  const place = (event) => Math.min(Math.max(0, event.clientX - plot.over.getBoundingClientRect().left), plot.over.clientWidth);
  const select = (to, done) => plot.setSelect({ left: Math.min(start, to), width: Math.abs(to - start), top: 0, height: plot.over.clientHeight }, done);
  const on = (name, act) => plot.over.addEventListener(name, (event) => event.pointerType === "touch" && event.isPrimary && act(place(event)));
  on("pointerdown", (x) => (start = x));
  on("pointermove", (x) => select(x, false));
  on("pointercancel", () => select(start, false));
  on("pointerup", (x) => {
    const moved = Math.abs(x - start) > 10;
    select(moved ? x : start, moved);
    if (!moved) point(plot.posToVal(x, "x"));
  });
}

/** Draws a GPU's chart in `card`, which is on the page already. `top` is the most that it must show. */
function chart(card, index, { times, values, drawn, tops, totals, stepAt, others, peak }, top, alone) {
  const gpu = report.gpus[index];
  // With room for the capacity's label.
  const ceiling = (1 + 20 / (CHART_HEIGHT - 66)) * top;
  const stops = [...new Set([...times, ...gpu.marks.map((mark) => mark.at / 1e6)])].sort((a, b) => a - b);
  const tip = el("div.tip", { hidden: "", role: "status" });
  // uPlot takes its height only in a microtask, too late for a scroll to the chart.
  const holder = el("div.plot", { tabindex: 0, role: "application", style: { height: `${CHART_HEIGHT}px` }, "aria-label":
    `Memory of ${gpu.label} over time. Arrows step through it, plus and minus zoom, zero shows the whole run.` });
  fill(card, chartHeading(gpu, ceiling), holder, tip, chartLegend(index, alone));

  let now = null;
  // A moment that a link or a key chose stays until the pointer itself moves.
  let pinned = false;
  function describe(seconds, reach) {
    now = seconds;
    const step = stepAt(seconds);
    const left = plot.valToPos(seconds, "x") + plot.over.offsetLeft + holder.offsetLeft;
    const onLeft = left > card.clientWidth / 2;
    const near = (at) => Math.abs(at - seconds) <= reach;
    const outside = others.findLast((each) => near(each.seconds))?.rows ?? [];
    const row = (label, bytes) => el("div.row", el("span", label), el("b.push", size(bytes)));
    fill(tip, el("div.soft", clock(seconds, (range[1] - range[0]) / 1000)),
      outside.map((each) => row(each.label, each.bytes)).reverse(),
      gpu.bands.map((band, at) => values[at][step] > 0 && row([tile(band, 16, 2), bandName(band)], values[at][step])).reverse(),
      row("together", totals[step] + total(outside)),
      gpu.marks.filter((mark) => near(mark.at / 1e6)).slice(0, 6)
        .map((mark) => el("div", `${MARKS[mark.kind][0]} ${markText(mark)}`)));
    tip.hidden = false;
    // What leads to a chosen moment, and what follows it, must stay in sight.
    const beside = pinned ? left - tip.offsetWidth / 2 : onLeft ? left - 16 - tip.offsetWidth : left + 16;
    tip.style.left = `${Math.max(0, Math.min(beside, card.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${holder.offsetTop + (pinned ? CHART_HEIGHT : 24)}px`;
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
    chosenMoment = seconds;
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
  const plot = new uPlot({
    width: holder.clientWidth, height: CHART_HEIGHT, padding: [18, 28, 0, 0], legend: { show: false },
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
    series: [{}, ...drawn.toReversed().map((at) => ({
      paths: uPlot.paths.stepped({ align: 1 }), points: { show: false }, width: 1, stroke: bandColour(gpu.bands[at]),
      fill: ({ ctx: pen }) => pen.createPattern(tile(gpu.bands[at], 8, Math.ceil(uPlot.pxRatio)), "repeat"),
    }))],
    hooks: {
      drawAxes: [(own) => drawOthers(own, others)],
      draw: [(own) => drawOverlay(own, gpu)],
      setCursor: [hover],
      setSelect: [({ select }) => {
        if (select.width > 3) zoom(plot.posToVal(select.left, "x"), plot.posToVal(select.left + select.width, "x"));
        plot.setSelect({ width: 0, height: 0 }, false);
      }],
    },
  }, [times, ...tops.toReversed()], holder);

  followTouch(plot, point);
  holder.addEventListener("blur", () => (tip.hidden = true));
  holder.addEventListener("keydown", (event) => {
    const at = now ?? (event.key.startsWith("Arrow") ? range[0] : interest(index));
    const stride = event.shiftKey ? (range[1] - range[0]) / 10 : 0;
    const closer = () => { zoomBy(0.5, at); point(at); };
    const action = {
      ArrowRight: () => point(stops.find((stop) => stop > at + stride) ?? stops.at(-1)),
      ArrowLeft: () => point(stops.findLast((stop) => stop < at - stride) ?? stops[0]),
      Home: () => point(stops[0]),
      End: () => point(stops.at(-1)),
      p: () => point(peak),
      "+": closer,
      "=": closer,
      "-": () => { zoomBy(2, at); point(at); },
      0: () => { zoom(...WHOLE); point(at); },
      Escape: () => (tip.hidden = true),
    }[event.key === "P" ? "p" : event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
  return { index, card, holder, plot, point, peak };
}
