// Builds elements and words figures. A string only ever becomes a text node, never markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((each) => element(tag, "", each)));
  const body = rows.map((cells) => row("td", cells));
  return element("div", "scrolls", element("table", "", row("th", headings), ...body));
}

// Keeps what the reader has scrolled to, and what they are selecting.
function refill(parent, ...children) {
  const selection = getSelection();
  if (!selection.isCollapsed && parent.contains(selection.anchorNode)) return;
  const scrolling = () => [...parent.querySelectorAll(".scrolls")];
  const places = scrolling().map((each) => [each.scrollLeft, each.scrollTop]);
  parent.replaceChildren(...children);
  scrolling().forEach((each, index) => places[index] && each.scrollTo(...places[index]));
}

const heading = (...children) => element("div", "heading", ...children);
const stateLabel = (state) => element("span", `state ${state}`, state);
const orDash = (format) => (value) => (value == null ? "–" : format(value));
const number = orDash((value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }));
const percent = orDash((fraction) => `${Math.round(100 * fraction)}%`);
const duration = orDash((ms) => (ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`));
const clock = (unixS) => new Date(1000 * unixS).toLocaleTimeString("en-GB");
