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

// `options` are pairs of a value and its label.
function select(name, options, onchange, value = options[0][0]) {
  const node = el("select", { name, onchange }, options.map(([value, label]) => el("option", { value }, label)));
  node.value = value;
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

const signed = (value) => (value > 0 ? "+" : "") + number(value);
const change = (value) => el(value > 0 ? "span.up" : value < 0 ? "span.down" : "span.faint", {}, signed(value));
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const unique = (values) => [...new Set(values)];

function mean(values) {
  const known = values.filter((value) => value != null);
  return known.length ? sum(known) / known.length : null;
}

function runLabel(run) {
  return el("span.run", {}, el("span.swatch", { style: `background: ${run.colour}` }), run.name);
}

const ROWS_AT_A_TIME = 200;

// A table whose rows are `{cells, open}`. A click or an arrow key opens one, and the first starts open.
function picker(heads, items) {
  const list = table(heads, []);
  const body = list.tBodies[0];
  const more = el("button", { onclick: extend }, "Show more");
  let current;

  function open(index) {
    if (index >= body.rows.length) extend();
    if (!items[index]) return;
    body.rows[current]?.classList.remove("open");
    body.rows[(current = index)].classList.add("open");
    items[index].open();
  }

  function extend() {
    const first = body.rows.length;
    const coming = items.slice(first, first + ROWS_AT_A_TIME);
    body.append(...coming.map((item, n) => tableRow(item.cells, { onclick: () => open(first + n) })));
    more.hidden = body.rows.length === items.length;
  }

  function onkeydown(event) {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!move) return;
    event.preventDefault();
    open(current + move);
    body.rows[current].scrollIntoView({ block: "nearest" });
  }

  open(0);
  return el("div.picker", { tabIndex: 0, onkeydown }, list, more);
}
