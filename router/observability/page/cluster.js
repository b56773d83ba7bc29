// Draws /v1/cluster and /v1/cluster/activity.

const DECISIONS_SHOWN = 20;

function showCluster(cluster, activity, points) {
  const pools = [...cluster.pools, cluster.router_pool];
  // A router of an earlier release lists no models.
  const models = cluster.models ?? [];
  const failed = models.filter((model) => model.state === "failed");
  refill(byId("model"), new Text(models.map((model) => model.name).join(", ") || cluster.model));
  showHealth(clusterState(pools, cluster.workers, models), [
    ...failed.map((model) => `The model ${model.name} cannot serve: ${model.problem}`),
    ...(cluster.config_problems ?? []).map((cause) =>
      `The latest configuration was refused, so the previous one stays in force: ${cause}`),
    ...pools.filter((pool) => pool.state !== "ready" && !pool.starting).map(poolProblem),
    ...cluster.workers.filter((worker) => worker.problem).map((worker) =>
      `${worker.id} gets no requests, because ${worker.problem}`),
    ...cluster.workers.flatMap((worker) =>
      worker.slow_transports.map((each) => `${worker.id}: KV transfers over ${each} are slow`)),
    ...activity.silent_routers.map((id) => `${id} does not answer, so these figures omit its requests`),
  ]);
  refill(byId("figures"), ...figures(activity));
  refill(byId("charts"), ...CHARTS.map((each) => chart(each, points)));
  const cards = cluster.pools.map((pool) => poolCard(pool, cluster));
  refill(byId("pools"), ...modelCards(cluster, activity), ...cards, routersCard(cluster), handOffsCard(activity));
  refill(byId("decisions"), ...decisions(cluster));
  byId("overview").hidden = byId("decisions").hidden = false;
  document.querySelector("main").classList.remove("stale");
}

function clearCluster() {
  for (const id of ["model", "figures", "charts", "pools", "decisions"]) byId(id).replaceChildren();
  byId("overview").hidden = byId("decisions").hidden = true;
}

// The cluster no longer answers, so nothing may claim to be ready now.
function markClusterAsPast() {
  document.querySelector("main").classList.add("stale");
  for (const label of document.querySelectorAll("main .state:not(.past)")) {
    label.className = "state past";
    label.textContent = `was ${label.textContent}`;
  }
}

function clusterState(pools, workers, models) {
  const short = pools.filter((pool) => pool.state !== "ready");
  if (short.length && short.every((pool) => pool.starting)) return "starting";
  if (!workers.some((worker) => worker.state === "ready") && !models.some(isResting)) return "down";
  return short.length || models.some((model) => model.state === "failed") ? "degraded" : "ready";
}

function poolProblem(pool) {
  const ready = pool.ready_workers ?? pool.ready_routers;
  const shortfall = `${count(ready, "replica")} ready, below its minimum of ${pool.min_replicas ?? 1}`;
  return `${pool.name}: ${pool.problem || shortfall}`;
}

function showHealth(state, problems) {
  byId("health").className = `state ${state}`;
  refill(byId("health"), new Text(state));
  refill(byId("problems"), ...problems.map((each) => keyed(each, element("p", "", each))));
}

function figures({ last_minute: minute, waiting_requests: waiting }) {
  return [
    ["Requests/s", number(minute.requests_per_s)],
    ["Output tokens/s", number(minute.tokens_per_s)],
    ["TTFT, p95", duration(minute.first_token_ms.p95)],
    ["Inter-token, p95", duration(minute.inter_token_ms.p95)],
    ["Cache hit rate", percent(minute.hit_rate)],
    ["Disaggregated", percent(minute.split_rate)],
    ["Refused / failed", `${number(minute.refusals)} / ${number(minute.failures)}`],
    ["Queued at routers now", number(waiting)],
  ].map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value)));
}

// A router of an earlier release lists no hand-offs.
function handOffsCard({ hand_offs: handOffs = [] }) {
  const rows = handOffs.map((path) => {
    const moved = `${count(path.transferred_tokens, "token")} over ${path.transport}`;
    const cells = [
      element("time", "", moment(path.unix_time_s)),
      element("span", "prefill", path.prefill_worker),
      path.transport ? `${moved}, ${duration(path.transfer_ms)}` : "none: cached or recomputed",
      element("span", "decode", path.decode_worker),
      number(path.migrations),
    ];
    return keyed(path.unix_time_s, tableRow(cells));
  });
  const none = "None yet. A hand-off is a request that is prefilled on one worker and decoded on another.";
  const body = rows.length
    ? table(["Ended", "Prefill", "KV transfer", "Decode", "Migrations"], rows)
    : element("small", "", none);
  return keyed("hand-offs", element("section", "", element("h2", "", "Latest hand-offs"), body));
}

// A router of an earlier release lists no role changes.
function decisions({ decisions: sizes, role_changes: roles = [] }) {
  const oldestFirst = [
    ...sizes.map((each) => ({ ...each, change: `${each.pool} ${each.from_replicas} → ${each.to_replicas}` })),
    ...roles.map((each) => ({ ...each, change: `${each.worker} ${each.from_role} → ${each.to_role}` })),
  ].sort((one, other) => one.unix_time_s - other.unix_time_s);
  const rows = oldestFirst.slice(-DECISIONS_SHOWN).reverse().map((each) => {
    const cells = [element("time", "", moment(each.unix_time_s)), each.change, each.reason];
    return keyed(`${each.unix_time_s} ${each.change}`, tableRow(cells));
  });
  const body = rows.length ? table(["Time", "Change", "Reason"], rows) : element("small", "", "None yet.");
  return [element("h2", "", "Scaling decisions"), body];
}
