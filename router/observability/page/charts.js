// Line charts of the points of /v1/cluster/activity.

const PLOT = { left: 42, right: 290, top: 6, bottom: 92 };
const LEAST_SPAN_S = 30;

const quantiles = (key) => [
  { name: "median", colour: "decode", read: (point) => point[key].p50 },
  { name: "p95", colour: "prefill", read: (point) => point[key].p95 },
];
const CHARTS = [
  { title: "Time to first token (TTFT)", format: duration, lines: quantiles("first_token_ms") },
  { title: "Inter-token latency", format: duration, lines: quantiles("inter_token_ms") },
  {
    title: "Waiting time, p95",
    format: duration,
    lines: [
      { name: "queue", colour: "prefill", read: (point) => point.queue_ms.p95 },
      { name: "KV transfer", colour: "transfer", read: (point) => point.transfer_ms.p95 },
    ],
  },
  {
    title: "Throughput",
    format: number,
    lines: [{ name: "output tokens/s", colour: "decode", read: (point) => point.tokens_per_s }],
  },
];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((times) => unit * times >= value);
}

// It breaks where there is no value. A stretch of one point shows as a dot.
function linePath(points, read, x, y) {
  let isBroken = true;
  const steps = points.map((point) => {
    const value = read(point);
    const at = `${x(point.unix_time_s)},${y(value)}`;
    const step = value == null ? "" : isBroken ? `M${at}h0.01` : `L${at}`;
    isBroken = value == null;
    return step;
  });
  return steps.join("");
}

function chart({ title, format, lines }, points) {
  const { left, right, top, bottom } = PLOT;
  const endS = points.at(-1)?.unix_time_s ?? Date.now() / 1000;
  const startS = Math.min(points[0]?.unix_time_s ?? endS, endS - LEAST_SPAN_S);
  const most = roundUp(Math.max(1, ...lines.flatMap((line) => points.map(line.read))));
  const x = (unixS) => left + ((right - left) * (unixS - startS)) / (endS - startS);
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const text = (words, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, words);
  const grid = [0, most / 2, most].flatMap((value) => [
    shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    text(format(value), left - 5, y(value) + 3, "end"),
  ]);
  const plot = shape(
    "svg",
    { viewBox: `0 0 ${right} ${bottom + 16}`, role: "img", "aria-label": title },
    ...grid,
    text(clock(startS), left, bottom + 14, "start"),
    text(clock(endS), right, bottom + 14, "end"),
    ...lines.map(({ colour, read }) =>
      shape("path", { class: colour, d: linePath(points, read, x, y) })),
  );
  const legend = lines.map(({ colour, name }) => element("small", colour, ` — ${name}`));
  const head = heading(element("h2", "", title), element("span", "", ...legend));
  return element("section", "", head, plot);
}
