// The contents are a `title`; a `summary` of [label, value, format]; `notes`; `charts` of {kind, title, key, limits};
// `columns` of [key, label, format]; and `rows`. A row has a `name`, a `kind` that colours it, and perhaps `can_skip`.

const contents = JSON.parse(byId("contents").textContent);
const has = (key) => (row) => row[key] !== null && row[key] !== undefined && row[key] !== "";
const columns = contents.columns.filter(([key]) => contents.rows.some(has(key)));

document.title = document.querySelector("h1").textContent = contents.title;
for (const [label, value, format] of contents.summary.filter(([, value]) => value !== null)) {
  const card = element(byId("summary"), "div");
  element(card, "dt", label);
  element(card, "dd", shown(value, format));
}
for (const note of contents.notes) element(byId("notes"), "li", note);

// The kinds that weigh most in the pictures get the colours, and the rest are grey.
const weights = new Map(contents.rows.map((row) => [row.kind, 0]));
for (const { key } of contents.charts.filter((chart) => chart.kind !== "series")) {
  const all = contents.rows.reduce((sum, row) => sum + (row[key] ?? 0), 0) || 1;
  for (const row of contents.rows) weights.set(row.kind, weights.get(row.kind) + (row[key] ?? 0) / all);
}
const kinds = [...weights.keys()].sort((a, b) => weights.get(b) - weights.get(a)).slice(0, 5);
contents.rows.forEach((row, place) => Object.assign(row, { place, shade: (kinds.indexOf(row.kind) + 6) % 6 }));
for (const [shade, kind] of (weights.size > 5 ? [...kinds, "others"] : kinds).entries()) {
  const entry = element(byId("legend"), "li");
  element(entry, "i").style.background = `var(--kind${shade})`;
  entry.append(kind);
}

const selection = {
  row: null,
  choose(row) {
    this.row = row;
    const figures = columns.slice(1).filter(([key]) => has(key)(row));
    byId("chosen").replaceChildren();
    element(byId("chosen"), "strong", row.name);
    byId("chosen").append(...figures.map(([key, label, format]) => ` \u00b7 ${label} ${shown(row[key], format)}`));
    charts.forEach((chart) => chart.draw());
    table.reveal(row);
  },
};
const table = new Table(columns, contents.rows, selection);
const charts = contents.charts.flatMap((chart) => {
  const rows = contents.rows.filter((row) => row[chart.key] > 0);
  const format = contents.columns.find(([key]) => key === chart.key)?.[2] ?? "count";
  return rows.length ? [new Chart(byId("charts"), { ...chart, format, depth: contents.rows.length }, rows, selection)] : [];
});
matchMedia("(prefers-color-scheme: dark)").onchange = () => charts.forEach((chart) => chart.draw());
