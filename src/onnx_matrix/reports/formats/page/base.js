"use strict";
// Shared data and DOM helpers. Text from records enters through text nodes, never as markup.

const GLYPHS = {
  pass: "✓", mismatch: "≠", unsupported: "–", error: "!", crash: "✕", timeout: "◷",
  flaky: "~", unverified: "?", invalid: "∅", skipped: "»", absent: "·",
};
const PAGE_SIZE = 40, SHORT_CELL_LENGTH = 12, LONG_CELL_LENGTH = 22;
const $ = (id) => document.getElementById(id);
const formatNumber = (value) => value.toLocaleString("en-US");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
// Rounded down, so that only a whole is 100%.
const formatPercent = (count, total) => `${(Math.floor(1000 * count / Math.max(1, total)) / 10).toFixed(1)}%`;
const formatMagnitude = (value, digits = 2) => (value >= 1e4 || (value && value < 0.01) ? value.toExponential(digits - 1).replace("+", "") : String(Number(value.toPrecision(digits))));
const range = (length) => Array.from({ length }, (_, index) => index);
const sum = (values) => values.reduce((total, value) => total + value, 0);

const data = JSON.parse($("data").textContent);
const { backends, cases, texts } = data;
const backendNames = backends.map((backend) => backend.name);
const caseIndices = new Map(cases.map((item, index) => [item.id, index]));
const disagreements = new Set(data.disagreements);
const getOutcome = (cell) => (cell === null ? "absent" : data.outcomes[cell[0] ?? cell]);
const isUnexpected = (cell) => Boolean(cell?.[1]);
const createGlyph = (outcome) => h("b", { "aria-hidden": "true" }, `${GLYPHS[outcome]} `);
const createChip = (outcome, text = outcome) => h(`span.chip.${outcome}`, null, createGlyph(outcome), text);

// Hyperscript: create the element "name.class1.class2", or "svg:name", with `properties` and `children`.
function h(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = name.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", name.slice(4)) : document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties || {})) {
    if (key.startsWith("on")) element[key] = value;
    else element.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const expandedLists = new Set();

// Append the first `maxCount` of `items` to `container`, or all if the list `key` was expanded before.
// Return a button that appends the rest and moves the focus to them, or false.
function appendItems(items, maxCount, draw, container, key = null) {
  const count = expandedLists.has(key) ? items.length : maxCount;
  const showAll = () => {
    const added = items.slice(count).map((item) => container.appendChild(draw(item)));
    if (key) expandedLists.add(key);
    focusElement(added[0].querySelector("a, summary") ?? added[0]);
    moreButton.remove();
  };
  const moreButton = items.length > count && h("button.link.more", { onclick: showAll }, `Show all ${formatNumber(items.length)}`);
  for (const item of items.slice(0, count)) container.append(draw(item));
  return moreButton;
}

// Focus `element`, even if the Tab key does not reach it.
function focusElement(element, options) {
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus(options);
}

// Create a table without its empty columns, which shows `maxCount` rows at first. `key` is as for `appendItems`.
// On a narrow screen each row is a card, whose cells show their headings.
function createTable(headings, rows, maxCount = 5 * PAGE_SIZE, key = null) {
  const columns = range(headings.length).filter((column) => rows.some((row) => row[column] !== ""));
  const getTag = (cell, { length } = cell.textContent ?? String(cell)) => (length > LONG_CELL_LENGTH ? "td.long" : length > SHORT_CELL_LENGTH ? "td" : "td.short");
  const createRow = (cells) => h("tr", null, columns.map((column) => h(getTag(cells[column]), { "data-heading": headings[column] }, cells[column])));
  const body = h("tbody"), moreButton = appendItems(rows, maxCount, createRow, body, key);
  return h("div.panel.plain", null,
    h("table", null, h("thead", null, h("tr", null, columns.map((column) => h("th", { scope: "col" }, headings[column])))), body), moreButton);
}

// Create a button with `label` that copies the text of `element`, and selects it in case the clipboard is denied.
function createCopyButton(element, label = "Copy") {
  const copyText = async () => {
    getSelection().selectAllChildren(element);
    button.textContent = await navigator.clipboard?.writeText(element.textContent).then(() => "Copied", () => "") || "Selected";
  };
  const button = h("button.copy", { onclick: copyText, onblur: () => { button.textContent = label; }, "aria-live": "polite" }, label);
  return button;
}

// Create a block that shows the command line `text`, with a button that copies it.
function createCommand(text) {
  const code = h("code", null, text);
  return h("div.command", null, createCopyButton(code), code);
}

// Create a container that scrolls, by keyboard too, and is announced as `label`.
const createScroller = (className, label, ...children) => h(`div.scroller.${className}`, { tabindex: 0, role: "group", "aria-label": label }, children);
