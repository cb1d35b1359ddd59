// The choice of a node: from a list, from a map of all nodes, or by one of its ranks.

/** Where a rank ran, in its last attempt: its node and GPU if they are known, and a sentence. */
function findRank(rank) {
  const index = report.processes.findLastIndex((process) => process.rank === rank);
  const absent = report.nodes.findIndex((node) => node.missing.includes(rank));
  if (absent >= 0) return { node: absent, text: `rank ${rank} left no trace; going by the ranks around it, its node is ${report.nodes[absent].host}` };
  if (index < 0) return { text: rank < report.world ? `rank ${rank} left no trace, and the traces do not show its node` : `the traces have no rank ${rank}` };
  const { label, state, uses } = report.processes[index];
  const node = report.nodes.findIndex((each) => each.processes.includes(index));
  const gpu = (uses.find((use) => use.standing === "home") ?? uses[0])?.gpu;
  return { node, gpu, text: `${label}: ${[report.nodes[node].host, report.gpus[gpu]?.label, state].filter(Boolean).join(", ")}` };
}

/** `choose` is given a node, and for a rank its GPU and its number. */
function nodePicker(choose) {
  const name = (node) => node.host + (node.tone ? ` (${node.tone})` : "");
  const answer = el("output.small", { id: "found" });
  const rank = el("input", { id: "rank", type: "number", min: 0, oninput: lookUp });
  const list = el("select", { id: "node", onchange: () => choose(list.selectedIndex) },
    report.nodes.map((node) => el("option", name(node))));
  const tiles = report.nodes.map((node, index) => el(`button.${node.tone ?? "calm"}${node.missing.length ? ".lacks" : ""}`,
    { title: name(node), tabindex: -1, onclick: () => choose(index) }, SIGNS[node.tone]));

  const lacking = report.nodes.filter((node) => node.missing.length > 0);
  const gaps = [
    ...lacking.slice(0, NODES_NAMED).map((node) => `${node.host} has no trace of ${node.missing.length > 1 ? "ranks" : "rank"} ${node.missing.join(", ")}`),
    lacking.length > NODES_NAMED && `${count(lacking.length - NODES_NAMED, "more node")} lack some`,
    report.absent && `no node that left a trace is known to have ${report.absent}`,
  ].filter(Boolean);

  function lookUp() {
    const number = rank.valueAsNumber;
    const found = Number.isInteger(number) && number >= 0 ? findRank(number) : {};
    if (found.node != null) choose(found.node, found.gpu, number);
    answer.textContent = found.text ?? "";
  }

  return {
    element: report.nodes.length > 1 && section("nodes", "Nodes", "What follows is about one node at a time.",
      el("div.card", el("div.row", el("label", "Node ", list), el("label", "Find a rank ", rank), answer),
        el("div.nodes", { "aria-hidden": true }, tiles, report.absent && el("button.lacks.warning", { disabled: "", title: report.absent }, "?")),
        gaps.length > 0 && el("p.soft.small.hint", { id: "lacking" }, `Dashed: ${gaps.join("; ")}.`))),
    show(node, byRank) {
      list.selectedIndex = node;
      tiles.forEach((each, index) => each.setAttribute("aria-current", index === node));
      if (!byRank) rank.value = answer.textContent = "";
    },
  };
}
