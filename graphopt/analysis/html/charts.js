// Each layout draws its axes, and returns a mark {row, x, y, width, height} for each row. A canvas keeps thousands quick.

const total = (rows, key) => rows.reduce((sum, row) => sum + row[key], 0);

// Halves of about equal weight, cut across the longer side.
function treemap(pen, rows, chart, box) {
  const marks = [];
  (function divide(part, x, y, width, height) {
    if (part.length === 1) return marks.push({ row: part[0], x, y, width, height, isLabelled: true });
    const all = total(part, chart.key);
    let count = 1, first = part[0][chart.key];
    while (count < part.length - 1 && first + part[count][chart.key] / 2 < all / 2) first += part[count++][chart.key];
    const [across, down] = width > height ? [(width * first) / all, 0] : [0, (height * first) / all];
    divide(part.slice(0, count), x, y, across || width, down || height);
    divide(part.slice(count), x + across, y + down, width - across, height - down);
  })([...rows].sort((a, b) => b[chart.key] - a[chart.key]), 0, 0, box.width, box.height);
  return marks;
}

// A bar for each value of `chart.by`, made up of its rows.
function stacks(pen, rows, chart, box) {
  const kinds = new Map(rows.map((row) => [row[chart.by], []]));
  for (const row of rows) kinds.get(row[chart.by]).push(row);
  const bars = [...kinds].sort((a, b) => total(b[1], chart.key) - total(a[1], chart.key));
  if (bars.length > 8) bars.push(["others", bars.splice(7).flatMap((bar) => bar[1])]);
  const longest = Math.max(...bars.map((bar) => total(bar[1], chart.key)));
  const pitch = Math.min(44, box.height / bars.length);
  return bars.flatMap(([kind, own], place) => {
    pen.fillText(`${kind}: ${shown(total(own, chart.key), chart.format)}`, 0, place * pitch + 11);
    let x = 0;
    return own.map((row) => {
      const width = (box.width * row[chart.key]) / longest;
      x += width;
      return { row, x: x - width, y: place * pitch + 15, width, height: pitch - 18 };
    });
  });
}

// A dot for each row, in order, on a scale of powers of ten. A flagged row with no figure, as for NaN, is at the top.
function series(pen, rows, chart, box) {
  const limits = chart.limits.filter(([value]) => value > 0);
  const limitPowers = limits.map(([value]) => Math.log10(value));
  const powers = [...rows.filter((row) => row[chart.key] > 0).map((row) => Math.log10(row[chart.key])), ...limitPowers];
  const top = Math.floor(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0)) + 1;
  const least = powers.reduce((a, b) => Math.min(a, b), top - 1);
  // Tiny values are drawn at the bottom, but that always lies under the limits.
  const bottom = Math.floor(Math.max(least, Math.min(top - 14, ...limitPowers.map((power) => power - 1))));
  const left = 42, dot = rows.length > 600 ? 3 : 6, flaggedDot = dot + 4;
  const yOf = (power) => 8 + ((top - Math.max(power, bottom)) / (top - bottom)) * (box.height - 16);
  const rule = (power, name) => {
    pen.fillStyle = color(name);
    pen.fillRect(left, yOf(power), box.width, 1);
  };
  for (let power = top; power >= bottom; power -= Math.ceil((top - bottom) / 7)) {
    rule(power, "rule");
    pen.fillStyle = color("faint");
    pen.fillText(power < -2 || power > 3 ? `1e${power}` : String(Number(`1e${power}`)), 0, yOf(power) + 4);
  }
  for (const [value, label] of limits) {
    rule(Math.log10(value), "red");
    pen.fillText(label, box.width - pen.measureText(label).width, yOf(Math.log10(value)) + 13);
  }
  const pitch = (box.width - left - flaggedDot) / Math.max(1, chart.depth - 1);
  return [...rows].sort((a, b) => a.place - b.place).map((row) => {
    const isFlagged = Boolean(chart.flags && row.is_flagged), size = isFlagged ? flaggedDot : dot;
    const y = yOf(row[chart.key] > 0 ? Math.log10(row[chart.key]) : top);
    return { row, x: left + row.place * pitch, y: y - size / 2, width: size, height: size, isFlagged };
  });
}

const LAYOUTS = { treemap, stacks, series };
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

class Chart {
  constructor(parent, chart, rows, selection) {
    Object.assign(this, { chart, rows, selection, marks: [] });
    const figure = element(parent, "figure");
    element(element(figure, "figcaption"), "h2", chart.title);
    this.canvas = Object.assign(element(figure, "canvas"), { tabIndex: 0 });
    this.canvas.setAttribute("role", "application");
    this.canvas.setAttribute("aria-label", `${chart.title}. The arrow keys choose a layer.`);
    this.canvas.onclick = (event) => selection.choose(this.nearest(event));
    this.canvas.onmousemove = (event) => (this.canvas.title = this.nearest(event).name);
    this.canvas.onkeydown = (event) => this.step(event);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  nearest({ offsetX, offsetY }) {
    const gap = (at, start, length) => Math.max(start - at, at - start - length, 0);
    const distance = (mark) => Math.hypot(gap(offsetX, mark.x, mark.width), gap(offsetY, mark.y, mark.height));
    return this.marks.reduce((best, mark) => (distance(mark) < distance(best) ? mark : best)).row;
  }

  step(event) {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    const at = this.marks.findIndex((mark) => mark.row === this.selection.row) + STEPS[event.key];
    this.selection.choose(this.marks[Math.max(0, Math.min(at, this.marks.length - 1))].row);
  }

  draw() {
    const box = this.canvas.getBoundingClientRect(), pen = this.canvas.getContext("2d");
    const [paper, ink] = [color("card"), color("ink")];
    const shades = new Map(Object.entries(this.chart.colors).map(([group, name]) => [group, color(name)]));
    const red = color("red"), plain = this.chart.color && color(this.chart.color);
    Object.assign(this.canvas, { width: box.width * devicePixelRatio, height: box.height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", fillStyle: ink });
    this.marks = LAYOUTS[this.chart.kind](pen, this.rows, this.chart, box);
    for (const { row, x, y, width, height, isLabelled, isFlagged } of this.marks) {
      const seam = Math.min(width, height) > 3 ? 1 : 0;
      pen.fillStyle = isFlagged ? red : plain ?? shades.get(row.group);
      pen.fillRect(x, y, width - seam, height - seam);
      if (isLabelled && width > 60 && height > 34) {
        const room = Math.floor(width / 7) - 1;
        pen.fillStyle = paper;
        pen.fillText(row.name.length > room ? "\u2026" + row.name.slice(1 - room) : row.name, x + 4, y + 14, width - 8);
        pen.fillText(shown(row[this.chart.key], this.chart.format), x + 4, y + 29, width - 8);
      }
    }
    const chosen = this.marks.find((mark) => mark.row === this.selection.row);
    for (const [strokeStyle, lineWidth] of chosen ? [[paper, 5], [ink, 2.5]] : []) {
      Object.assign(pen, { strokeStyle, lineWidth }).strokeRect(chosen.x - 2, chosen.y - 2, chosen.width + 3, chosen.height + 3);
    }
  }
}
