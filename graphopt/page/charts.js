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

// A bar for each kind, made up of its rows.
function stacks(pen, rows, chart, box) {
  const kinds = Map.groupBy(rows, (row) => row.kind);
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

// A dot for each row, in order, on a scale of powers of ten.
function series(pen, rows, chart, box) {
  const limits = chart.limits.filter(([value]) => value > 0);
  const powers = [...rows.map((row) => row[chart.key]), ...limits.map(([value]) => value)].map(Math.log10);
  const top = Math.floor(powers.reduce((a, b) => Math.max(a, b))) + 1;
  const bottom = Math.max(top - 14, Math.floor(powers.reduce((a, b) => Math.min(a, b))));
  const left = 42, size = rows.length > 600 ? 3 : 6;
  const level = (power) => 8 + ((top - Math.max(power, bottom)) / (top - bottom)) * (box.height - 16);
  const rule = (power, name) => {
    pen.fillStyle = colour(name);
    pen.fillRect(left, level(power), box.width, 1);
  };
  for (let power = top; power >= bottom; power -= Math.ceil((top - bottom) / 7)) {
    rule(power, "rule");
    pen.fillStyle = colour("faint");
    pen.fillText(power < -2 || power > 3 ? `1e${power}` : String(Number(`1e${power}`)), 0, level(power) + 4);
  }
  for (const [value, label] of limits) {
    rule(Math.log10(value), "limit");
    pen.fillText(label, box.width - pen.measureText(label).width, level(Math.log10(value)) + 13);
  }
  const pitch = (box.width - left - size) / Math.max(1, chart.depth - 1);
  return rows.map((row, at) => ({ row, x: left + row.place * pitch, y: level(powers[at]) - size / 2, width: size, height: size }));
}

const LAYOUTS = { treemap, stacks, series };
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

class Chart {
  constructor(parent, chart, rows, selection) {
    Object.assign(this, { chart, rows, selection, marks: [] });
    const figure = element(parent, "figure");
    element(element(figure, "figcaption"), "h2", chart.title);
    this.canvas = Object.assign(element(figure, "canvas"), { tabIndex: 0, role: "application" });
    this.canvas.ariaLabel = `${chart.title}. The arrow keys choose a layer.`;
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
    const [paper, ink] = [colour("card"), colour("ink")], shades = [0, 1, 2, 3, 4, 5].map((n) => colour("kind" + n));
    Object.assign(this.canvas, { width: box.width * devicePixelRatio, height: box.height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", fillStyle: ink });
    this.marks = LAYOUTS[this.chart.kind](pen, this.rows, this.chart, box);
    for (const { row, x, y, width, height, isLabelled } of this.marks) {
      const seam = Math.min(width, height) > 3 ? 1 : 0;
      pen.fillStyle = shades[row.shade];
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
