// Lays out the sections, in the order of the questions that they answer.

const data = JSON.parse(document.getElementById("data").textContent);

function section(id, title, ...children) {
  document.querySelector("nav").append(element("a", { href: `#${id}` }, title));
  const heading = id !== "verdict" && element("h2", {}, title);
  document.querySelector("main").append(element("section", { id, "aria-label": title }, heading, ...children));
}

function finding({ message, remedy, line, module }) {
  const place = [line && `At ${line}`, module && `${line ? "in" : "In"} ${module}`].filter(Boolean).join(", ");
  return element("div", { class: "finding" },
    element("p", {}, element("b", {}, message)), element("p", {}, remedy), place && faint(place));
}

function showVerdict() {
  section("verdict", "Verdict",
    element("h1", {}, data.verdict[0]),
    element("p", {}, data.verdict.slice(1).join(" ")),
    faint(`${data.summary}. ${data.origin}.`),
    data.findings.length ? data.findings.map(finding) : faint("None of the usual problems was found."),
    data.notes.map((note) => element("p", { class: "note" }, note)));
}

function showSteps(steps) {
  if (!steps) return section("steps", "Steps", faint("This profile has no steps. An optimizer's step marks them, as does the profiler's step()."));
  const means = [steps.width > 1 && `${count(steps.width)} steps`, steps.ranks > 1 && `${count(steps.ranks)} ranks`].filter(Boolean);
  section("steps", "Steps", means.length > 0 && faint(`Each bar is the mean over ${means.join(" and ")}.`), stepChart(steps));
}

function formatOf(key) {
  if (key === "flops_per_s") return (rate) => `${flops(rate)}/s`;
  return key.endsWith("_ns") ? time : key.endsWith("bytes") ? bytes : key === "flops" ? flops : count;
}

function showTable(table, title) {
  if (!table) return;
  const columns = Object.entries(table.headings).flatMap(([key, heading], place) => [
    { key, title: heading, always: place === 0, format: table.columns[key].some((value) => typeof value === "number") && formatOf(key) },
    ...(key === "self_ns" ? [shareColumn(key, "Self %", table.self_ns)] : []),
  ]);
  section(title.toLowerCase(), title, sortableTable(title.toLowerCase(), table, columns, { sortBy: "self_ns", searchable: true }));
}

function showModules(modules) {
  if (!modules) return section("modules", "Modules", faint("No module is in this profile. torch.profiler records them only with with_stack=True."));
  const omitted = modules.count - modules.columns.module.length;
  section("modules", "Modules",
    faint("Width is time. Click or press Enter to zoom in, and Escape to zoom out; the arrow keys move.",
      omitted > 0 && ` The ${count(omitted)} lightest modules are left out.`),
    legend([["forward", "flame-forward"], ["backward", "flame-backward"]]),
    flameChart(modules));
}

function showMemory(memory) {
  if (!memory.length) return section("memory", "Memory", faint("No allocation is in this profile. Record with profile_memory=True, or --profile-memory."));
  section("memory", "Memory", ...memory.flatMap((history) => {
    const peak = Math.max(...history.level);
    const columns = [
      { key: "module", title: "Live at the peak, by module", always: true, missing: "(outside any module)" },
      { key: "line", title: "Line" },
      { key: "blocks", title: "Blocks", format: count },
      { key: "bytes", title: "Live", format: bytes },
      shareColumn("bytes", "Of the peak", peak),
    ];
    return [
      element("h3", {}, `${history.device}: peak ${bytes(peak)}`),
      memoryChart(history),
      history.live.count > 0 && sortableTable(`live memory on ${history.device}`, history.live, columns, { sortBy: "bytes" }),
    ];
  }));
}

function showRanks(ranks) {
  if (!ranks) return;
  const parts = [["compute_ns", "Compute", "forward"], ["waiting_ns", "Waiting in collectives", "backward"], ["other_ns", "Other", "other"]];
  const longest = Math.max(...ranks.columns.total_ns);
  const bar = (row) => element("td", { style: "width: 45%" }, element("div", { class: "stack" },
    parts.map(([key, , colour]) => element("i", { style: `width: ${percent(row[key] / longest)}; background: var(--${colour})` }))));
  const columns = [
    { key: "rank", title: "Rank", format: String, always: true },
    { key: "total_ns", title: "Split", format: time, left: true, cell: bar },
    ...parts.map(([key, title]) => ({ key, title, format: time, always: true })),
    { key: "total_ns", title: "Total", format: time },
    { key: "collectives", title: "Collectives", format: count },
  ];
  section("ranks", "Ranks", legend(parts.map(([, title, colour]) => [title.toLowerCase(), colour])),
    sortableTable("ranks", ranks, columns, { sortBy: "rank", ascending: true }));
}

const drawings = { step: showSteps, module: showModules, memory: showMemory, rank: showRanks };
showVerdict();
for (const { by, title, content } of data.sections) (drawings[by] ?? showTable)(content, title);
