// Who held a GPU when it refused a request: as one bar, by holder and module, and line by line.

/** How each kind of row is named and drawn in the bar. Rows of one name are taken together. */
const KINDS = {
  "tensors": () => ({ label: "tensors", fill: "var(--tensors)" }),
  "allocations": () => ({ label: "allocations", fill: "var(--weights)" }),
  "cache": () => ({ label: "unused cache", fill: "var(--weights)", look: "pale" }),
  "library": () => ({ label: "libraries", fill: "var(--c7)" }),
  "context": () => ({ label: "context", fill: "var(--rest)", look: "pale" }),
  "job-process": (row, many) => ({ label: many ? "the job's other processes" : row.owner, fill: many ? "var(--c2)" : colourOf(row.process), look: "striped" }),
  "outside-process": (row, many) => ({ label: `${many ? "processes" : row.owner} outside the job`, fill: "var(--outside)", look: "striped" }),
  "reserved": () => ({ label: "reserved by the driver", fill: "var(--rest)" }),
  "unexplained": (row) => ({ label: row.what.replace(/ \(.*/, ""), fill: "var(--rest)", look: "striped" }),
  "free": () => ({ label: "free", look: "empty" }),
};

function ledgerParts({ rows, census }) {
  const parts = new Map();
  for (const row of rows.filter((each) => each.bytes > 0)) {
    const part = KINDS[row.kind](row, rows.filter((other) => other.kind === row.kind).length > 3);
    if (!parts.has(part.label)) parts.set(part.label, { ...part, bytes: 0 });
    parts.get(part.label).bytes += row.bytes;
    if (row.basis !== "measured") parts.get(part.label).basis = row.basis;
  }
  return [...parts.values()].flatMap((part) => {
    if (part.label !== "tensors" || !census) return part;
    // Other threads may have gone on between the refusal and its census.
    const missed = part.bytes - census.bytes;
    return roleParts({ ...census.roles, other: Math.max(0, census.roles.other + missed) });
  });
}

/** The GPU from end to end, and under it the request, from where the free memory begins. */
function ledgerBar(ledger) {
  const parts = ledgerParts(ledger);
  const whole = total(parts);
  const free = parts.find((part) => part.label === "free")?.bytes;
  const asked = free != null && ledger.request > 0 && Math.min(ledger.request, free + whole / 4);
  const width = Math.max(whole, whole - free + asked || 0);
  return [
    el("div", stackedBar("div.strip", parts, width),
      asked && el("div.request.error",
        el("span.small", el("b.toned", `✕ asked for ${size(ledger.request)}`), `, with ${size(free)} free`),
        el(`span.asked${asked < ledger.request ? ".cut" : ""}`, { style: { width: percent(asked, width), "margin-right": percent(width - (whole - free + asked), width) } }))),
    partsLegend(parts)];
}

function ledgerTable({ total: capacity, rows }) {
  const whole = capacity ?? total(rows);
  const bar = (row) => stackedBar("div.bars", [{ label: row.what, bytes: row.bytes, ...KINDS[row.kind](row, false), ...(row.kind === "tensors" && { fill: "var(--note)" }) }], whole);
  return table("Ledger", [["Holder"], ["What", "lead"], ["Size", "figure"], ["Share", "share"], ["From", "code", "below"]],
    rows.map((row) => [row.owner, [prose(row.what), row.basis !== "measured" && el("span.soft", ` (${row.basis})`)], size(row.bytes), bar(row), row.site]));
}

/** The tensor that was refused, and the like tensors that explain the most. */
function refusedTensors({ refused, dominant }) {
  const form = (tensor) => tensorForm(tensor) && el("code.name", tensorForm(tensor));
  return remarks([
    refused && ["refused", form(refused), refused.operator && [" in ", el("code", refused.operator)]],
    dominant && ["largest", `${size(dominant.bytes)} in ${count(dominant.count, "tensor")} like `, form(dominant), dominant.kind && `: ${dominant.kind}`],
  ].filter(Boolean));
}

function ledgerCard({ ledger }) {
  const census = ledger.census?.bytes > 0 && ledger.census;
  return el("div.card.pile", el("h3", ledger.title), ledgerBar(ledger), refusedTensors(ledger),
    census && [el("h4", prose(census.title)), censusDetail(census)],
    el("h4", "The whole GPU, line by line"), ledgerTable(ledger));
}

function ledgerSection() {
  const refusals = report.findings.filter((finding) => finding.ledger);
  return refusals.length > 0 && section("ledger", "At the refusal", "Who held the GPU when a request was refused.", refusals.map(ledgerCard));
}
