// What the tensors are for, what keeps them, and which modules they belong to.

const ROLES = {
  weights: ["weights", "--weights"],
  gradients: ["gradients", "--gradients"],
  optimizer: ["optimizer state", "--optimizer"],
  activations: ["activations", "--activations"],
  other: ["other tensors", "--tensors"],
};
const THROUGH = { graph: "through autograd's graph", exception: "through an exception's frames", cycle: "in a cycle that awaits collection" };
const HOLDERS_AT_FIRST = 8;

function roleParts(roles) {
  return Object.entries(ROLES).filter(([role]) => roles[role] > 0)
    .map(([role, [label, colour]]) => ({ label, bytes: roles[role], fill: `var(${colour})` }));
}

/** Parts side by side, each `{label, bytes, fill, look}`, as wide as their share of `whole`. */
function stackedBar(spec, parts, whole) {
  return el(spec, { "aria-hidden": true }, parts.map((part) => el(`span.part.${part.look ?? "solid"}`,
    { title: `${part.label}: ${size(part.bytes)}`, style: { width: percent(part.bytes, whole), "--fill": part.fill } },
    spec.includes("strip") && el("span", part.label))));
}

function partsLegend(parts) {
  return el("ul.legend.parts", parts.map((part) => el("li",
    el(`span.part.key.${part.look ?? "solid"}`, { style: { "--fill": part.fill } }), `${part.label} `, el("b", size(part.bytes)),
    part.basis && part.basis !== "measured" && el("span.soft", ` (${part.basis})`))));
}

function holdersTable(census, all = false) {
  const notable = census.holders.filter((holder, at) => all || (at < HOLDERS_AT_FIRST && holder.bytes >= census.bytes / 1000));
  const hidden = census.holders.slice(notable.length);
  const more = { count: hidden.length + census.more.count, bytes: total(hidden) + census.more.bytes };
  const row = (holder) => {
    const parts = roleParts(holder.roles);
    const main = parts.filter((part) => part.bytes >= holder.bytes / 10).map((part) => part.label).join(", ");
    return [
      [el("code.name", holder.name), holder.function && el("span.soft.small", ` in ${holder.function}()`), holder.stale && [" ", badge("warning", "no longer needed")],
        el("div.soft.small", [count(holder.tensors, "tensor") + (main === ROLES.other[0] ? "" : `: ${main}`), THROUGH[holder.through]].filter(Boolean).join(", ")),
        holder.site && el("div.small", el("span.soft", "stored at "), el("code", { title: holder.site.source }, holder.site.name))],
      size(holder.bytes), stackedBar("div.bars", parts, census.bytes)];
  };
  const rest = (label, bytes) => [label, size(bytes), stackedBar("div.bars", [{ label: "tensors", bytes, fill: "var(--rest)" }], census.bytes)];
  const openAll = () => {
    const whole = holdersTable(census, true);
    box.replaceWith(whole);
    whole.focus();
  };
  const box = table("Holders", [["Held by", "lead"], ["Size", "figure"], ["Share", "share"]], [
    ...notable.map(row),
    more.count > 0 && rest(el(hidden.length ? "button" : "span.soft", { onclick: openAll }, count(more.count, "more holder")), more.bytes),
    census.unnamed > 0 && rest(el("span.soft", "no holder found"), census.unnamed),
  ].filter(Boolean));
  return box;
}

/** The modules by the steps of their names. Each has the bytes of those in it too. */
function moduleTree(modules) {
  const twig = (name) => ({ name, weights: 0, gradients: 0, activations: 0, children: new Map() });
  const root = twig("");
  for (const module of modules) {
    let item = root;
    for (const step of module.name.match(/\[(?:'[^']*'|[^\]])*\]|\.?[^.[]+|./g) ?? [""]) {
      if (!item.children.has(step)) item.children.set(step, twig(item.name + step));
      item = item.children.get(step);
      for (const role of ["weights", "gradients", "activations"]) item[role] += module[role];
    }
    item.module = module;
  }
  return root;
}

function modulesBlock(census) {
  const weight = (item) => item.weights + item.gradients + item.activations;
  const within = (item) => [...item.children.values()].sort((a, b) => weight(b) - weight(a));
  const root = moduleTree(census.modules);
  const most = largest(within(root).map(weight));
  function branchOf(item, parent, depth) {
    // A container with one thing in it needs no line of its own.
    while (!item.module && item.children.size === 1) [item] = item.children.values();
    const { frozen, sharded, copy_of: original } = item.module ?? {};
    const notes = [frozen && "frozen", sharded && "sharded", original && `like ${original}`].filter(Boolean).join(", ");
    const figure = (role) => el("span.figure", { "data-heading": role }, item[role] > 0 && size(item[role]));
    const line = el(`${item.children.size ? "summary" : "div"}.module`, { title: item.name, style: { "--depth": Math.min(depth, 6) } },
      el("span.lead", el("code", item.name.slice(parent.name.length)), notes && el("span.soft.small", ` ${notes}`)),
      figure("weights"), figure("gradients"), figure("activations"), stackedBar("span.bars", roleParts(item), most));
    if (!item.children.size) return line;
    return el("details", { open: depth === 0 && weight(item) === most ? "" : null }, line, within(item).map((child) => branchOf(child, item, depth + 1)));
  }
  return el("div.modules",
    el("div.module.headings", el("span", "Module"), ["Weights", "Gradients", "Activations"].map((text) => el("span.figure", text)), el("span")),
    within(root).map((item) => branchOf(item, root, 0)),
    el("p.soft.small", "A module includes those in it, and * stands for many. Activations are inferred from stacks."));
}

const tensorForm = ({ dtype, shape }) => [dtype, shape && `[${shape.join(", ")}]`].filter(Boolean).join(" ");

function groupsTable({ groups, bytes }) {
  const row = (group) => {
    const [role, colour] = ROLES[group.role ?? "other"];
    const facts = [count(group.count, "tensor"), group.role && group.role !== "other" && role, group.saved_by && `saved by ${group.saved_by}`];
    return [[el("code.name", tensorForm(group)), group.kind && [" ", el("b.small", group.kind)], el("div.soft.small", facts.filter(Boolean).join(", "))],
      size(group.bytes), stackedBar("div.bars", [{ label: role, bytes: group.bytes, fill: `var(${colour})` }], bytes)];
  };
  return el("div.groups", table("Shapes", [["Shape", "lead"], ["Size", "figure"], ["Share", "share"]], groups.map(row)));
}

function censusDetail(census) {
  return [el("div.halves.census", holdersTable(census), census.modules.length > 0 && modulesBlock(census)),
    census.groups.length > 0 && groupsTable(census)];
}

function censusSection() {
  const { census } = report;
  if (!(census?.bytes > 0)) return null;
  const parts = roleParts(census.roles);
  // Against the whole GPU, a few small tensors could not be told apart.
  const rest = !report.fit && census.bytes >= census.capacity / 10 ? census.capacity - census.bytes : 0;
  if (rest > 0) parts.push({ label: "rest of the GPU, used or free", bytes: rest, look: "empty" });
  return section("census", "Tensors", report.fit && "On the fullest GPU, in the trial that gave the need.",
    el("div.card.pile", el("h3", prose(census.title)), stackedBar("div.strip", parts, total(parts)), partsLegend(parts), censusDetail(census)));
}
