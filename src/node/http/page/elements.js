"use strict";
// Making elements, and changing those on the page no more than needed.

const SVG = "http://www.w3.org/2000/svg", SVG_TAGS = ["svg", "g", "path", "polygon", "rect", "text", "title"];

// Everything on the page is made here, and a string always becomes a text node.
function make(tag, attributes, ...children) {
  const element = SVG_TAGS.includes(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children.flat().filter(Boolean));
  return element;
}

// Gives `parent` these children. What stays the same is left in place, so a selection outlasts a refresh.
function update(parent, wanted) {
  const keyOf = node => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`, spare = [...parent.childNodes];
  const take = test => {
    const at = spare.findIndex(test);
    return at < 0 ? null : spare.splice(at, 1)[0];
  };
  const same = wanted.map(node => take(old => keyOf(old) === keyOf(node)));
  // A problem whose figure has changed has a new key.
  const kept = wanted.map((node, at) => same[at] ?? (node.id ? null : take(old => old.nodeName === node.nodeName && !old.id)));
  spare.forEach(old => old.remove());
  wanted.forEach((node, at) => {
    if (kept[at]) patch(kept[at], node);
    const child = kept[at] ?? node, next = parent.childNodes[at] ?? null;
    if (child !== next) parent.insertBefore(child, next);
  });
}

function patch(old, node) {
  if (old.nodeType === Node.TEXT_NODE) return patchText(old, node.data);
  // The reader decides whether a list is open.
  old.getAttributeNames().filter(name => name !== "open" && !node.hasAttribute(name)).forEach(name => old.removeAttribute(name));
  for (const {name, value} of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  update(old, [...node.childNodes]);
}

// The new part goes in before the old one is deleted, so that a selection around it does not collapse.
function patchText(node, text) {
  const old = node.data, shorter = Math.min(old.length, text.length);
  if (old === text) return;
  let start = 0, tail = 0;
  while (start < shorter && old[start] === text[start]) start++;
  while (tail < shorter - start && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.insertData(start, text.slice(start, text.length - tail));
  node.deleteData(text.length - tail, old.length - tail - start);
}

// A column is its heading, what it shows of an item, and its class.
function table(style, items, keyOf, columns) {
  const cells = item => columns.map(([label, show, style = ""]) => make("td", {class: style, "data-label": label}, show(item)));
  return make("table", {class: style},
    make("thead", {}, make("tr", {}, columns.map(([label, , style = ""]) => make("th", {class: style}, label)))),
    make("tbody", {}, items.map(item => make("tr", {"data-key": keyOf(item)}, cells(item)))));
}

// The elements past `limit` are folded away.
function folded(elements, limit) {
  const rest = elements.length > limit + 1 ? elements.slice(limit) : [];
  return [...elements.slice(0, elements.length - rest.length), rest.length && make("details", {}, make("summary", {}, `${rest.length} more`), rest)];
}

const known = (value, show) => value == null ? "" : show(value);
const count = value => known(value, value => Math.round(value).toLocaleString("en"));
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const sum = table => Object.values(table).reduce((a, b) => a + b, 0);

function duration(seconds) {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < .01 ? 1 : 0)} ms`;
  const [unit, size] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

