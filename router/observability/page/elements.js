// Builds elements and words figures. A string only ever becomes a text node, never markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const tableRow = (cells, tag = "td") =>
  element("tr", "", ...cells.map((each) => element(tag, "", each)));

function table(headings, rows) {
  // A narrow screen has no room for columns, so there each cell shows its own heading.
  for (const cell of rows.flatMap((row) => [...row.cells])) {
    if (cell.cellIndex && cell.colSpan === 1) cell.dataset.heading = headings[cell.cellIndex];
  }
  return element("div", "scrolls", element("table", "", tableRow(headings, "th"), ...rows));
}

const heading = (...children) => element("div", "heading", ...children);
const stateLabel = (state) => element("span", `state ${state}`, state);
const orDash = (format) => (value) => (value == null ? "–" : format(value));
const number = orDash((value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }));
const percent = orDash((fraction) => `${Math.round(100 * fraction)}%`);
const duration = orDash((ms) => (ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`));
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const clock = (unixS) => new Date(1000 * unixS).toLocaleTimeString("en-GB");

// The time of day, after the date unless that is today.
function moment(unixS) {
  const date = new Date(1000 * unixS);
  if (date.toDateString() === new Date().toDateString()) return clock(unixS);
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${clock(unixS)}`;
}
