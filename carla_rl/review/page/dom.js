// Building DOM elements and formatting numbers. Text only ever enters the page as text nodes.
"use strict";

const MISSING_VALUE = "–";

/** Creates an element, as in el("a.card", { href, onclick }, ...children). Null and false attributes are left out. */
function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  setChildren(element, ...children);
  return element;
}

/** Nested arrays are flattened, and null, false and "" are skipped. So a child may be `condition && element`. */
function setChildren(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...present);
}

/** A labelled <select>. Each option is [value, text]. */
function dropdown(label, options, selectedValue, onChange) {
  const items = options.map(([value, text]) => {
    const selected = String(value) === String(selectedValue);
    return el("option", { value, selected }, text);
  });
  const onchange = (event) => onChange(event.target.value);
  return el("label", {}, label, el("select", { "aria-label": label, onchange }, items));
}

/** A panel with a title bar. `extras` follow the title in that bar. */
function card(title, body, ...extras) {
  const titleBar = el("div.bar", {}, el("h2", {}, title), extras);
  return el("section.card", {}, titleBar, body);
}

function tableCard(title, headings, rows) {
  const tableRow = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  const table = el("table", {}, tableRow("th", headings), rows.map((cells) => tableRow("td", cells)));
  return card(title, el("div.scroll", {}, table));
}

function colourDot(colour) {
  return el("span.dot", { style: `background:${colour}` });
}

function placeholder(text) {
  return el("p.empty", {}, text);
}

/** On a Mac, a click with Ctrl is a right click. */
function isPrimaryButton(event) {
  return !event.button && !event.ctrlKey;
}

function download(fileName, url) {
  el("a", { href: url, download: fileName }).click();
}

function formatNumber(value, digits = 0) {
  if (value == null) return MISSING_VALUE;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits, signDisplay: "negative" };
  return value.toLocaleString("en", options);
}

function formatPercent(fraction) {
  return fraction == null ? MISSING_VALUE : `${Math.round(100 * fraction)}%`;
}

/** "off_route" becomes "off route". */
function formatName(name) {
  return String(name).replaceAll("_", " ");
}

/** As h:mm:ss, or m:ss. */
function formatDuration(seconds) {
  if (seconds == null) return MISSING_VALUE;
  const total = Math.round(seconds);
  const hours = Math.floor(total / 3600);
  const minutes = Math.floor(total / 60) % 60;
  const pad = (value) => String(value).padStart(2, "0");
  return hours ? `${hours}:${pad(minutes)}:${pad(total % 60)}` : `${minutes}:${pad(total % 60)}`;
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** A Map from each key to its items, in the order of first appearance. */
function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
