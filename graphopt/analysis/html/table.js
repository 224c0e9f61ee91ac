// The table shows a page of its rows at a time, which keeps thousands quick.

const ROWS_ON_A_PAGE = 50;
const forAShell = (name) => (/^[\w@%+=:,./-]+$/.test(name) ? name : `'${name.replaceAll("'", `'"'"'`)}'`);

function addCells(line, columns, row) {
  line.classList.toggle("flagged", Boolean(row.is_flagged));
  for (const [key, , format] of columns) element(line, "td", shown(row[key], format)).className = format;
}

// All its rows at once, in the order given.
function plainTable(table, { columns, rows }) {
  const used = filled(columns, rows), heading = element(element(table, "thead"), "tr"), body = element(table, "tbody");
  for (const [, label, format] of used) Object.assign(element(heading, "th", label), { className: format, scope: "col" });
  for (const row of rows) addCells(element(body, "tr"), used, row);
}

class Table {
  constructor(columns, rows, selection) {
    Object.assign(this, { columns, rows, selection, listed: rows, page: 0, key: null, direction: 1, ticked: new Set() });
    this.hasTicks = rows.some((row) => row.can_skip);
    if (this.hasTicks) {
      const field = copyLine(byId("skipping"), "To leave the ticked layers alone");
      Object.assign(field, { id: "skip", placeholder: "Tick layers in the table" });
    }
    const heading = document.querySelector("#rows thead tr");
    if (this.hasTicks) element(heading, "th", "Skip");
    for (const [key, label, format] of columns) {
      const cell = Object.assign(element(heading, "th"), { className: format, scope: "col" });
      element(cell, "button", label).onclick = () => this.sort(cell, key, format);
    }
    byId("filter").oninput = () => this.list();
    byId("previous").onclick = () => this.turn(-1);
    byId("next").onclick = () => this.turn(1);
    this.draw();
  }

  sort(cell, key, format) {
    this.direction = key === this.key ? -this.direction : format === "text" ? 1 : -1;
    this.key = key;
    for (const other of cell.parentNode.children) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", this.direction > 0 ? "ascending" : "descending");
    this.list();
  }

  list() {
    const wanted = byId("filter").value.trim().toLowerCase();
    const texts = this.columns.filter(([, , format]) => format === "text").map(([key]) => key);
    this.listed = this.rows.filter((row) => texts.some((key) => (row[key] ?? "").toLowerCase().includes(wanted)));
    const value = (row) => (Array.isArray(row[this.key]) ? row[this.key].reduce((a, b) => a * b, 1) : row[this.key] ?? null);
    const order = (a, b) => (a === null) - (b === null) || this.direction * ((a > b) - (a < b));
    if (this.key) this.listed.sort((a, b) => order(value(a), value(b)));
    this.page = 0;
    this.draw();
  }

  turn(pages) {
    this.page = Math.max(0, Math.min(this.page + pages, Math.ceil(this.listed.length / ROWS_ON_A_PAGE) - 1));
    this.draw();
  }

  reveal(row) {
    if (!this.listed.includes(row)) {
      byId("filter").value = "";
      this.list();
    }
    const page = Math.floor(this.listed.indexOf(row) / ROWS_ON_A_PAGE), hasFocus = document.activeElement.tagName === "TR";
    if (page !== this.page) this.turn(page - this.page);
    this.highlight();
    if (!hasFocus) return;
    this.lines.get(row).focus({ preventScroll: true });
    this.lines.get(row).scrollIntoView({ block: "nearest" });
  }

  tick(row, isTicked) {
    this.ticked[isTicked ? "add" : "delete"](row);
    byId("skip").value = [...this.ticked].map(({ name }) => "--skip " + forAShell(name)).join(" ");
    byId("skip").dispatchEvent(new Event("input"));
  }

  draw() {
    const body = document.querySelector("#rows tbody"), start = this.page * ROWS_ON_A_PAGE;
    const own = this.listed.slice(start, start + ROWS_ON_A_PAGE);
    body.replaceChildren();
    this.lines = new Map(own.map((row) => [row, this.line(body, row)]));
    byId("place").textContent = own.length ? `${start + 1} to ${start + own.length} of ${this.listed.length}` : "Nothing matches";
    this.highlight();
  }

  line(body, row) {
    const line = element(body, "tr"), first = this.hasTicks && element(line, "td");
    const box = row.can_skip && Object.assign(element(first, "input"), { type: "checkbox", tabIndex: -1 });
    if (box) Object.assign(box, { checked: this.ticked.has(row), onchange: () => this.tick(row, box.checked) });
    if (box) box.setAttribute("aria-label", `Skip ${row.name}`);
    addCells(line, this.columns, row);
    line.onclick = () => this.selection.choose(row);
    line.onkeydown = (event) => {
      if (event.key === " " && event.target === line) box && box.click();
      else if (event.key === "Enter") this.selection.choose(row);
      else if (event.key in STEPS) {
        const at = this.listed.indexOf(row) + STEPS[event.key];
        this.selection.choose(this.listed[Math.max(0, Math.min(at, this.listed.length - 1))]);
      } else return;
      event.preventDefault();
    };
    return line;
  }

  // The whole table is one stop for the Tab key.
  highlight() {
    const stop = this.lines.get(this.selection.row) ?? this.lines.values().next().value;
    for (const [row, line] of this.lines) {
      line.tabIndex = line === stop ? 0 : -1;
      if (row === this.selection.row) line.setAttribute("aria-current", "true");
      else line.removeAttribute("aria-current");
    }
  }
}
