"use strict";

function withUnit(value, units) {
  const step = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log10(value) / 3)));
  return (step ? (value / 1000 ** step).toFixed(1) : value) + units[step];
}

function rounded(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(2);
  return Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });
}

const FORMATS = {
  shape: (dims) => dims.join(" \u00d7 "),
  bytes: (value) => withUnit(value, [" B", " kB", " MB", " GB"]),
  count: (value) => (value < 1e5 ? value.toLocaleString("en") : withUnit(value, ["", " k", " M", " G", " T"])),
  time: (value) => rounded(value) + " ms",
  times: (value) => rounded(value) + "\u00d7",
  number: rounded,
  cosine: (value) => value.toFixed(6),
  percent: (value) => (100 * value).toFixed(1) + "%",
  perplexity: (value) => value.toPrecision(4),
};

function shown(value, format) {
  if (value === null || value === undefined) return "";
  return typeof value === "string" ? value : FORMATS[format](value);
}

// Text goes in as text, never as markup: names come from a model.
function element(parent, tag, text = "") {
  const made = parent.appendChild(document.createElement(tag));
  made.textContent = text;
  return made;
}

const byId = (id) => document.getElementById(id);
const has = (key) => (row) => row[key] !== null && row[key] !== undefined && row[key] !== "";
const filled = (columns, rows) => columns.filter(([key]) => rows.some(has(key)));

// A line of text to copy, with its label and its button.
function copyLine(parent, label, text = "") {
  const line = Object.assign(element(parent, "div"), { className: "copy" });
  const field = Object.assign(element(element(line, "label", label), "input"), { readOnly: true, value: text });
  const button = element(line, "button", "Copy"), outcome = element(line, "span");
  outcome.setAttribute("role", "status");
  field.oninput = () => (outcome.textContent = "");
  button.onclick = async () => {
    if (!field.value) return (outcome.textContent = "Nothing to copy yet");
    field.select();
    try {
      await navigator.clipboard.writeText(field.value);
      outcome.textContent = "Copied";
    } catch {
      outcome.textContent = "The browser does not allow it. The line is selected: copy it with the keyboard";
    }
  };
  return field;
}

function color(name) {
  return getComputedStyle(document.documentElement).getPropertyValue("--" + name);
}
