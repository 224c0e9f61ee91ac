"use strict";

function withUnit(value, units) {
  const step = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log10(value) / 3)));
  return (step ? (value / 1000 ** step).toFixed(1) : value) + units[step];
}

function rounded(value) {
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(1) : Number(value.toPrecision(3)).toLocaleString("en");
}

const FORMATS = {
  shape: (dims) => dims.join(" \u00d7 "),
  bytes: (value) => withUnit(value, [" B", " kB", " MB", " GB"]),
  count: (value) => (value < 1e5 ? value.toLocaleString("en") : withUnit(value, ["", " k", " M", " G", " T"])),
  time: (value) => rounded(value) + " ms",
  times: (value) => rounded(value) + "\u00d7",
  number: rounded,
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

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue("--" + name);
}
