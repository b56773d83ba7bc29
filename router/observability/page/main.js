// Polls the cluster's status.

const REFRESH_MS = 2000;
const [LATEST_S, KEPT_S] = [60, 600];

const pointAt = new Map();
// When the cluster that is shown last answered, or 0 if none is shown.
let heardMs = 0;
let latestRefresh = 0;
let refreshTimer;
// Asking for the list of models counts as a request, so the page asks only when it has changed.
let offeredNames;

function remember(points, isWhole) {
  if (isWhole) pointAt.clear();
  // The oldest may lack a router that was asked a moment later.
  for (const point of points.slice(pointAt.has(points[0]?.unix_time_s) ? 1 : 0)) {
    pointAt.set(point.unix_time_s, point);
  }
  const ends = [...pointAt.keys()].sort((a, b) => a - b);
  while (ends[0] < ends.at(-1) - KEPT_S) pointAt.delete(ends.shift());
  return ends.map((end) => pointAt.get(end));
}

function forgetCluster() {
  pointAt.clear();
  heardMs = 0;
  byId("heard").textContent = "";
  clearCluster();
}

function showAnswer(cluster, activity, isWhole) {
  heardMs = Date.now();
  const names = JSON.stringify([cluster.models?.map((model) => model.name), Object.keys(cluster.traffic ?? {})]);
  if (isWhole || names !== offeredNames) offerModels();
  offeredNames = names;
  byId("heard").textContent = `Updated at ${clock(heardMs / 1000)}`;
  showCluster(cluster, activity, remember(activity.points, isWhole));
}

function showLocked(error) {
  forgetCluster();
  byId("sign-in").hidden = false;
  byId("try-model").hidden = true;
  if (error.status === 403) offerModels();
  const hint = "Enter an admin's key to see the cluster, or any tenant's to try a prompt.";
  const notAdmin =
    "This key is valid, but it is not an admin's, so the cluster is not shown. " +
    "You can try a prompt with it below.";
  const cause = error.status === 401 ? "This key is not valid." : error.message;
  showHealth("locked", [error.code === "not_admin" ? notAdmin : apiKey ? `${cause} ${hint}` : hint]);
}

function showUnreachable(error) {
  const retry = "The page keeps trying.";
  if (!heardMs) {
    showHealth("unreachable", [`The cluster does not answer. ${error.message} ${retry}`]);
    return;
  }
  const agoS = Math.round((Date.now() - heardMs) / 1000);
  const ago = agoS < 120 ? `${agoS} s` : `${number(Math.round(agoS / 60))} min`;
  byId("heard").textContent = `Last heard from ${ago} ago`;
  const heard = `The cluster was last heard from at ${moment(heardMs / 1000)}, and is shown as it was then.`;
  showHealth("unreachable", [`${heard} ${error.message} ${retry}`]);
  markClusterAsPast();
}

async function refresh() {
  clearTimeout(refreshTimer);
  const mine = ++latestRefresh;
  const isWhole = Date.now() - heardMs > (1000 * LATEST_S) / 2;
  const paths = ["v1/cluster", `v1/cluster/activity?seconds=${isWhole ? KEPT_S : LATEST_S}`];
  const answer = await Promise.all(paths.map(getJson)).catch((error) => error);
  if (mine !== latestRefresh) return;
  const isLocked = [401, 403].includes(answer.status);
  // Asking again with a key that was refused would only fill the log.
  if (!document.hidden && !isLocked) refreshTimer = setTimeout(refresh, REFRESH_MS);
  if (Array.isArray(answer)) showAnswer(...answer, isWhole);
  else if (isLocked) showLocked(answer);
  else showUnreachable(answer);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // No key has anything else, and a header could not hold it.
  const key = byId("key").value.trim().replace(/[^!-~]/g, "?");
  if (key !== apiKey) {
    // What one key was shown is not for the next, even if the router cannot be asked just now.
    forgetCluster();
    clearReply();
    if (!key) byId("try").reset();
    showHealth("connecting", []);
    apiKey = key;
    byId("try-model").replaceChildren();
  }
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
