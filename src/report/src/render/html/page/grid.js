// Ranks by GPUs, and the choice of a node.

const ROWS_AT_FIRST = 32;

function gridCell(use) {
  if (!use) return el("td", { "aria-label": "not used" });
  const mark = { stray: el("b.toned.warning", "▲ stray"), home: el("span.soft", "home") }[use.standing];
  return el(`td.${use.standing}`, { title: use.opened && `context opened at ${use.opened}` },
    el("div.row", mark ?? el("span", use.standing), el("b.push", size(use.peak))),
    el("div.soft.small", use.context == null ? "context unsized" : `context ~${size(use.context)}`));
}

function grid(node, all = false) {
  const gpus = report.nodes[node].gpus;
  const processes = report.nodes[node].processes.map((index) => report.processes[index]);
  const shown = all ? processes : processes.slice(0, ROWS_AT_FIRST);
  const card = el("div.card", el("div.scroll", { tabindex: 0, role: "group", "aria-label": "Ranks by GPUs" }, el("table.matrix", { style: { "--gpus": gpus.length } },
    el("thead", el("tr", el("th", { scope: "col" }, "Process"), gpus.map((gpu) => el("th", { scope: "col" }, report.gpus[gpu].label)))),
    el("tbody", shown.map((process) => el("tr",
      el("th", { scope: "row" }, process.label, el("div.soft.small", process.state)),
      gpus.map((gpu) => gridCell(process.uses.find((use) => use.gpu === gpu)))))))),
  shown.length < processes.length &&
    el("button", { onclick: () => card.replaceWith(grid(node, true)) }, `Show all ${processes.length} processes`));
  return card;
}

/** A list for the keyboard, and a map of all nodes for the eye. */
function nodePicker(choose) {
  const name = (node) => node.host + (node.tone ? ` (${node.tone})` : "");
  const list = el("select", { id: "node", onchange: () => choose(list.selectedIndex) },
    report.nodes.map((node) => el("option", name(node))));
  const tiles = report.nodes.map((node, index) => el(`button.${node.tone ?? "calm"}`,
    { title: name(node), tabindex: -1, onclick: () => choose(index) }, SIGNS[node.tone]));
  return {
    element: report.nodes.length > 1 && section("nodes", "Nodes", "What follows is about one node at a time.",
      el("div.card", el("label", "Node ", list), el("div.nodes", { "aria-hidden": true }, tiles))),
    show(node) {
      list.selectedIndex = node;
      tiles.forEach((tile, index) => tile.setAttribute("aria-current", index === node));
    },
  };
}
