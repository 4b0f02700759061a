// Building the page. Strings only ever become text nodes, so no text is read as markup.
"use strict";

// `spec` is a tag and its classes, as in "div.card.failed".
function el(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const field = (label, ...controls) => el("label", {}, el("span.faint", {}, label), controls);
const notice = (text) => el("p.notice", {}, text);
const empty = (text) => el("p.empty", {}, text);
const table = (heads, rows) =>
  el("table", {}, el("thead", {}, el("tr", {}, heads.map((head) => el("th", {}, head)))), el("tbody", {}, rows));
const tableRow = (cells, properties = {}) => el("tr", properties, cells.map((cell) => el("td", {}, cell)));

function number(value) {
  if (value == null) return "–";
  if (Number.isInteger(value)) return value.toLocaleString("en");
  return Math.abs(value) < 1e-3 ? value.toExponential(1) : String(+value.toPrecision(Math.abs(value) < 1e3 ? 3 : 6));
}

const percent = (share) => `${Math.round(100 * share) || 0}%`;
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const change = (value) => el(value > 0 ? "span.up" : value < 0 ? "span.down" : "span.faint", {}, signed(value));
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const unique = (values) => [...new Set(values)];
// As in core/rewards.py.
const isClose = (a, b) => Math.abs(a - b) <= Math.max(1e-12, 1e-10 * Math.max(Math.abs(a), Math.abs(b)));

// The same function of an object, which works out each result once.
function remembered(compute) {
  const known = new WeakMap();
  return (object) => known.get(object) ?? known.set(object, compute(object)).get(object);
}

function mean(values) {
  const known = values.filter((value) => value != null);
  return known.length ? sum(known) / known.length : null;
}

function runLabel(run) {
  return el("span.run", { title: run.name }, el("span.swatch", { style: `background: ${run.colour}` }), run.label);
}
