// What every part of the page needs. Text from a trace only ever becomes a text node.
const report = JSON.parse(document.getElementById("data").textContent);

/** An element: `el("p.soft", {title}, "text", child, [more])`. Null and false are left out. */
function el(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const part of parts.flat(Infinity)) {
    if (part == null || part === false) continue;
    if (part instanceof Node || typeof part !== "object") node.append(part);
    else for (const [name, value] of Object.entries(part)) {
      if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
      else if (name === "style") for (const [key, text] of Object.entries(value)) node.style.setProperty(key, text);
      else if (value != null) node.setAttribute(name, value);
    }
  }
  return node;
}

function fill(parent, ...parts) {
  parent.replaceChildren(...el("div", parts).childNodes);
}

function section(id, title, remark, ...body) {
  return el("section", { id, "aria-label": title },
    el("div.row", el("h2", title), remark && el("span.soft.small", remark)), body);
}

/** A box that scrolls sideways, also by the keyboard. */
const scroller = (name, ...body) => el("div.scroll", { tabindex: 0, role: "group", "aria-label": name }, body);

/**
 * A table. A column is `[heading, ...classes]`: "figure", "code", "share", and for a narrow screen,
 * where a row becomes a few lines, "named" (its heading goes with it) and "below" (a line of its own).
 */
function table(name, columns, rows) {
  const classes = columns.map(([, ...names]) => names.map((each) => `.${each}`).join(""));
  return scroller(name, el("table.lined",
    el("thead", el("tr", columns.map(([heading], at) => el(`th${classes[at]}`, { scope: "col" }, heading)))),
    el("tbody", rows.map((row) => el("tr", row.map((cell, at) => el(`td${classes[at]}`, { "data-heading": columns[at][0] }, cell && [cell].flat().filter((part) => part !== ""))))))));
}

/** A sentence, with what it has between backticks as code. */
const prose = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? el("code.name", part) : part));

/** A table whose cells are the text report's. */
function plainTable({ columns, rows }) {
  const kind = ({ title, figures }, at) => (figures ? [title, "figure", "named"] : [title, ...(at && title === "Memory" ? ["named"] : ["below"])]);
  return table(columns.map((column) => column.title).join(", "), columns.map(kind), rows.map((row) => row.map(prose)));
}

/** A list of `[label, ...text]`. */
const remarks = (lines) => lines.length > 0 && el("dl.remarks", lines.map(([label, ...text]) => [el("dt", label), el("dd", text)]));

/** Code to paste, with a button that copies it. */
function pasteBlock(code) {
  const text = el("pre", code);
  const button = el("button.copy", { "aria-live": "polite", onclick: copy, onblur: () => (button.textContent = "Copy") }, "Copy");
  async function copy() {
    try {
      await navigator.clipboard.writeText(code);
      button.textContent = "Copied";
    } catch {
      // A page that came over plain HTTP has no clipboard object.
      getSelection().selectAllChildren(text);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  }
  return el("div.code.fix", text, button);
}

function siteBlock(site) {
  return site && el("div.code",
    el("code.soft", { title: site.file }, site.name, site.changed && " (the file has changed since the run)"),
    site.source && el("pre", site.source));
}

const total = (items, of = (item) => item.bytes) => items.reduce((sum, item) => sum + of(item), 0);
const largest = (numbers, least = 0) => numbers.reduce((most, number) => Math.max(most, number), least);
const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Under `gpuwatch fit` nothing was measured. */
const basisOf = (basis) => (report.fit && basis === "measured" ? "simulated" : basis);

/** As the text report spells sizes. */
function size(bytes) {
  if (bytes == null) return "unknown";
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  let value = bytes / 1024;
  for (const unit of ["KiB", "MiB"]) {
    if (value < 1023.5) return `${value.toFixed(value < 9.95 && value % 1 ? 1 : 0)} ${unit}`;
    value /= 1024;
  }
  return value < 1023.95 ? `${value.toFixed(1)} GiB` : `${(value / 1024).toFixed(1)} TiB`;
}

/** A time since the run began, precise enough to tell apart moments `step` seconds from each other. */
function clock(seconds, step = report.seconds < 120 ? 0.01 : 1) {
  const digits = Math.min(6, Math.max(0, Math.ceil(-Math.log10(step) - 1e-9)));
  const rounded = Number(seconds.toFixed(digits));
  if (report.seconds < 120) return `${rounded.toFixed(digits)} s`;
  const minutes = String(Math.floor(rounded / 60) % 60).padStart(2, "0");
  const rest = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  return `${Math.floor(rounded / 3600)}:${minutes}:${rest}`;
}

const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** A process has one colour and one pattern everywhere. */
const shadeOf = (process) => (process == null ? null : report.processes[process].shade);
const colourOf = (process) => (process == null ? "var(--rest)" : `var(--c${shadeOf(process) % 8})`);

const SIGNS = { error: "✕", warning: "▲", note: "●", good: "✓" };
const badge = (tone, text = tone) => el(`span.badge.${tone}`, `${SIGNS[tone]} ${text}`);

function frameText(index) {
  const frame = report.frames[index];
  return frame.function ? `${frame.function} (${frame.place})` : frame.place;
}
