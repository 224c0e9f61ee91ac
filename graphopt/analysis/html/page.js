// The contents are:
//   title, notes
//   summary   [label, value, format] for each card
//   colors    the name of a color in page.css for each group of rows
//   charts    {kind, title, key, limits}; with `by` for stacks, `flags` if flagged rows stand out, or one `color` for all
//   columns   [key, label, format]
//   rows      {name, group, ...}; perhaps with `can_skip`, `is_flagged`, and a `place` along the depth
// and perhaps a `warning`, `commands` of [purpose, line], `outputs` of {columns, rows}, and the name of a `chosen` row.

const contents = JSON.parse(byId("contents").textContent);
const columns = filled(contents.columns, contents.rows);

document.title = document.querySelector("h1").textContent = contents.title;
for (const [label, value, format] of contents.summary.filter(([, value]) => value !== null)) {
  const card = element(byId("summary"), "div");
  element(card, "dt", label);
  element(card, "dd", shown(value, format));
}
for (const note of contents.notes) element(byId("notes"), "li", note);

byId("warning").textContent = contents.warning ?? "";
for (const [purpose, line] of contents.commands ?? []) copyLine(byId("commands"), purpose, line);
if (contents.outputs) plainTable(byId("outputs"), contents.outputs);
document.querySelector("main").hidden = !contents.rows.length;

contents.rows.forEach((row, place) => (row.place ??= place));
for (const [group, name] of Object.entries(contents.colors)) {
  if (!contents.rows.some((row) => row.group === group)) continue;
  const entry = element(byId("legend"), "li");
  element(entry, "i").style.background = `var(--${name})`;
  entry.append(group);
}

// The bar stays at the top of the window, and its height follows its text. Nothing should be scrolled to beneath it.
const keepClearOfBar = () => (document.documentElement.style.scrollPaddingTop = byId("chosen").offsetHeight + 8 + "px");
new ResizeObserver(keepClearOfBar).observe(byId("chosen"));

const selection = {
  row: null,
  choose(row) {
    this.row = row;
    const figures = columns.slice(1).filter(([key]) => has(key)(row));
    byId("chosen").replaceChildren();
    element(byId("chosen"), "strong", row.name);
    byId("chosen").append(...figures.map(([key, label, format]) => ` \u00b7 ${label} ${shown(row[key], format)}`));
    keepClearOfBar();
    charts.forEach((chart) => chart.draw());
    table.reveal(row);
  },
};
const table = new Table(columns, contents.rows, selection);
const charts = contents.charts.flatMap((chart) => {
  const rows = contents.rows.filter((row) => row[chart.key] > 0 || (chart.flags && row.is_flagged));
  const format = contents.columns.find(([key]) => key === chart.key)?.[2] ?? "count";
  const settings = { ...chart, format, depth: contents.rows.length, colors: contents.colors };
  return rows.length ? [new Chart(byId("charts"), settings, rows, selection)] : [];
});
const firstChosen = contents.rows.find((row) => row.name === contents.chosen);
if (firstChosen) selection.choose(firstChosen);
matchMedia("(prefers-color-scheme: dark)").onchange = () => charts.forEach((chart) => chart.draw());
