// Asks the cluster how it is, again and again.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const [LATEST_S, KEPT_S] = [60, 600];

// In memory alone, so it goes with the tab.
let apiKey = "";
const pointAt = new Map();
let heardMs = 0;
let latestRefresh = 0;
let refreshTimer;

// Paths are relative, for the sake of a proxy that adds a prefix.
async function request(path, options) {
  const headers = { ...options.headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `HTTP ${response.status}`);
  throw Object.assign(error, { status: response.status });
}

async function getJson(path) {
  return (await request(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
}

function remember(points, isWhole) {
  if (isWhole) pointAt.clear();
  // The oldest may lack a router that was asked a moment later.
  for (const point of points.slice(pointAt.has(points[0]?.unix_time_s) ? 1 : 0)) {
    pointAt.set(point.unix_time_s, point);
  }
  const ends = [...pointAt.keys()].sort((a, b) => a - b);
  while (ends[0] < ends.at(-1) - KEPT_S) pointAt.delete(ends.shift());
  heardMs = Date.now();
  return ends.map((end) => pointAt.get(end));
}

function showFailure(error) {
  if (error.status !== 401 && error.status !== 403) {
    showHealth("unreachable", [`The router does not answer: ${error.message}`]);
    return;
  }
  byId("sign-in").hidden = false;
  const hint = "Enter an admin's key to see the cluster, or any tenant's to try a prompt.";
  showHealth("locked", [apiKey && error.status === 401 ? `This key is not valid. ${hint}` : hint]);
}

async function refresh() {
  clearTimeout(refreshTimer);
  const mine = ++latestRefresh;
  const isWhole = Date.now() - heardMs > (1000 * LATEST_S) / 2;
  const paths = ["v1/cluster", `v1/cluster/activity?seconds=${isWhole ? KEPT_S : LATEST_S}`];
  const answer = await Promise.all(paths.map(getJson)).catch((error) => error);
  if (mine !== latestRefresh) return;
  const hasFailed = !Array.isArray(answer);
  // Asking again with a key that was refused would only fill the log.
  if (!document.hidden && ![401, 403].includes(answer.status)) {
    refreshTimer = setTimeout(refresh, REFRESH_MS);
  }
  document.querySelector("main").classList.toggle("stale", hasFailed);
  if (hasFailed) showFailure(answer);
  else showCluster(...answer, remember(answer[1].points, isWhole));
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // No key has anything else, and a header could not hold it.
  apiKey = byId("key").value.trim().replace(/[^!-~]/g, "?");
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
