// Puts the page together, and shows the view that the address names.

const byNode = { grid: el("div"), flame: el("div"), sites: el("div") };
let shownNode = null;

/** `gpu` is by default that of the node's first finding, and `rank` one to mark. */
function showNode(node, gpu = report.findings.find((finding) => report.gpus[finding.gpu]?.node === node)?.gpu, rank = null) {
  const chosen = rank == null ? null : gpu;
  if (node !== shownNode) [range, chosenMoment] = [busyRange(node), null];
  if (node !== shownNode || chosen !== chosenGpu) {
    chosenGpu = chosen;
    drawCharts(node);
  }
  shownNode = node;
  picker.show(node, rank != null);
  fill(byNode.grid, grid(node, rank));
  fill(byNode.flame, flameCard(node, gpu));
  fill(byNode.sites, sitesCard(node));
}

const picker = nodePicker((node, gpu, rank) => {
  showNode(node, gpu, rank);
  address.write({ node, show: "nodes" });
  // The field stays in sight, as more digits may follow.
  if (rank != null && charts[0]?.card.getBoundingClientRect().bottom > innerHeight) picker.element.scrollIntoView();
});

/** `show` is an element's id, or "moment-" and a finding's number. */
function showView({ show = "", node }) {
  const finding = report.findings[/^moment-(\d+)$/.exec(show)?.[1]];
  if (finding?.gpu != null && finding.at != null) {
    showNode(report.gpus[finding.gpu].node, finding.gpu);
    showMoment(finding);
    return;
  }
  const chosen = /^\d+$/.test(node) && node < report.nodes.length ? Number(node) : shownNode ?? firstNode;
  if (hasNodes && chosen !== shownNode) showNode(chosen);
  const target = document.getElementById(show);
  if (!target) return;
  if (target.tabIndex < 0) target.tabIndex = -1;
  target.scrollIntoView({ block: target.matches("section") ? "start" : "nearest" });
  target.focus({ preventScroll: true });
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let chosenTheme = ["light", "dark"].find((theme) => theme === address.read().theme);

function applyTheme() {
  const theme = chosenTheme ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  themeButton.textContent = theme === "dark" ? "Light" : "Dark";
  if (shownNode != null) drawCharts(shownNode);
}

const themeButton = el("button", {
  id: "theme", title: "Change the colours",
  onclick() {
    chosenTheme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    address.write({ theme: chosenTheme });
    applyTheme();
  },
});
prefersDark.addEventListener("change", applyTheme);
applyTheme();

const hasNodes = report.nodes.length > 0;
const firstNode = report.findings.map((finding) => report.gpus[finding.gpu]?.node ?? finding.nodes[0]).find((node) => node != null) ?? 0;
const sections = [
  ...(report.fit ? [fitSection(), censusSection(), findingsSection(), ledgerSection()] : [findingsSection(), ledgerSection(), censusSection()]),
  baselineSection(),
  picker.element,
  hasNodes && memorySection(),
  hasNodes && section("grid", "Ranks by GPUs", "The most that each process held from the driver. Contexts are estimated.", byNode.grid),
  hasNodes && section("flame", "Who held the memory", null, byNode.flame),
  report.sites.rows.length > 0 && section("sites", "Call sites", "What each line held at a process's peak and at its end, where that was most.", byNode.sites),
].filter(Boolean);

// A run without findings can fail a gate on growth, and its usual headline would deny that.
const headline = [report.gates.length > 0 && "Gate failed", (report.findings.length > 0 || !report.gates.length) && report.headline]
  .filter(Boolean).join(": ").replace(/^./, (letter) => letter.toUpperCase());
document.title = `gpuwatch: ${headline}`;
document.body.append(
  el("header",
    el("div.row.top", el("span.brand", "gpuwatch"),
      el("nav.push.small", sections.map((each) => link("a", { show: each.id }, null, each.getAttribute("aria-label")))), themeButton),
    el("h1", el(`span.toned.${report.tone}`, { "aria-hidden": true }, `${SIGNS[report.tone]} `), headline),
    el("p.soft", report.command && [el("code", report.command), report.facts.length > 0 && " · "], report.facts.join(" · ")),
    report.redacted && el("p.small", { id: "redacted" }, badge("note", "redacted"),
      el("span.soft", " Host and user names, directories, arguments and source text are left out."))),
  el("main", gateCard(), sections),
  el("footer.soft.small", report.footer.map((text) => el("p", prose(text)))));
showView(address.read());
// The theme is not a step that Back undoes.
addEventListener("popstate", () => {
  if (chosenTheme) address.write({ theme: chosenTheme });
  showView(address.read());
});
