// The findings and their remedies, failed gates, and remarks on the run.

const NODES_NAMED = 4;

function stackBlock(title, index) {
  if (index == null) return null;
  const stack = report.stacks[index];
  const lines = (frames) => frames.map((frame) =>
    el(report.frames[frame].own ? "b" : "span", `${frameText(frame)}\n`));
  return el("details", el("summary", title, stack.thread && `, on thread ${stack.thread}`),
    el("pre", lines(stack.python)), el("pre", lines(stack.native)));
}

function remedyBlock(remedy) {
  return el("li.remedy",
    el("p", el("b.label", remedy.label), " ", prose(remedy.text)),
    (remedy.saving || remedy.enough != null) && el("p.row.small",
      remedy.saving && el("span", el("b", remedy.saving), el("span.soft", ` (${basisOf(remedy.basis)})`)),
      remedy.enough != null && (remedy.enough ? badge("good", "enough") : badge("warning", "not enough alone"))),
    remedy.code && pasteBlock(remedy.code));
}

function findingCard(finding, number) {
  const id = `finding-${number}`;
  const nodes = report.nodes.length > 1 ? finding.nodes : [];
  const where = nodes.length > 0 && [[nodes.length > 1 ? "nodes" : "node",
    nodes.slice(0, NODES_NAMED).map((node, at) => [at > 0 && ", ", link("a.node", { show: "grid", node }, id, report.nodes[node].host)]),
    nodes.length > NODES_NAMED && ` and ${nodes.length - NODES_NAMED} more`,
    finding.id === "missing-ranks" && " (inferred from the ranks around it)"]];
  return el(`article.card.finding.${finding.severity}`, { id, tabindex: -1 },
    el("div.row", badge(finding.severity),
      el("code.soft", finding.id, finding.cause && `: ${finding.cause}`),
      finding.at != null && finding.gpu != null &&
        link("a.push.small.moment", { show: `moment-${number}`, node: report.gpus[finding.gpu].node }, id, `Show at ${clock(momentOf(finding))} ↓`)),
    el("h3", prose(finding.summary)),
    el("div.halves",
      el("div.pile", siteBlock(finding.site),
        remarks([...(where || []), ...finding.details.map((detail) => [detail.label, prose(detail.text), siteBlock(detail.site)])])),
      finding.remedies.length > 0 && el("ul.remedies.pile", { "aria-label": "Remedies" }, finding.remedies.map(remedyBlock))),
    el("div.stacks", stackBlock("Stack", finding.stack), stackBlock("Stack of the line to blame", finding.culprit_stack)));
}

function gateCard() {
  return report.gates.length > 0 && el("div.card.verdict.error", { id: "gate" },
    el("div.row", badge("error", "gate failed"), report.baseline && link("a.push.small", { show: "baseline" }, "gate", "Show what changed ↓")),
    report.gates.map((reason) => el("h3", prose(reason))));
}

function findingsSection() {
  const list = (title, lines) => lines.length > 0 &&
    el("div.card", el("h3", title), el("ul", lines.map((text) => el("li", prose(text)))));
  const cards = [...report.findings.map(findingCard),
    list("The job is waiting", report.hang), list("How it ended", report.attempts), list("What the traces do not show", report.gaps),
  ].filter(Boolean);
  return cards.length > 0 && el("section", { id: "findings", "aria-label": report.findings.length ? "Findings" : "Remarks" },
    el("div.cards", cards),
    report.try_it && el("div.card.pile", { id: "try-it" }, el("p", prose(report.try_it.text)), pasteBlock(report.try_it.code)));
}
