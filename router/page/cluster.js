// Draws /v1/cluster and /v1/cluster/activity.

const DECISIONS_SHOWN = 20;

function showCluster(cluster, activity, points) {
  const pools = [...cluster.pools, cluster.router_pool];
  const isServing = cluster.workers.some((worker) => worker.state === "ready");
  const isWhole = pools.every((pool) => pool.state === "ready");
  byId("model").textContent = cluster.model;
  showHealth(!isServing ? "down" : isWhole ? "ready" : "degraded", [
    ...pools.filter((pool) => pool.problem).map((pool) => `${pool.name}: ${pool.problem}`),
    ...cluster.workers.flatMap((worker) =>
      worker.slow_transports.map((each) => `${worker.id}: KV transfers over ${each} are slow`)),
    ...activity.silent_routers.map((id) => `${id} does not answer; the figures leave it out`),
  ]);
  refill(byId("figures"), ...figures(activity));
  refill(byId("charts"), ...CHARTS.map((each) => chart(each, points)));
  const cards = cluster.pools.map((pool) => poolCard(pool, cluster.workers));
  refill(byId("pools"), ...cards, routersCard(cluster), pathsCard(activity.paths));
  refill(byId("decisions"), ...decisions(cluster.decisions));
  byId("overview").hidden = byId("decisions").hidden = false;
}

function showHealth(state, problems) {
  byId("health").className = `state ${state}`;
  byId("health").textContent = state;
  // Left alone while unchanged, or a screen reader would say them again at each refresh.
  if (byId("problems").textContent !== problems.join("")) {
    refill(byId("problems"), ...problems.map((each) => element("p", "", each)));
  }
}

function figures({ last_minute: minute, waiting_requests: waiting }) {
  return [
    ["Requests/s, last minute", number(minute.requests_per_s)],
    ["First token, p95", duration(minute.first_token_ms.p95)],
    ["Between tokens, p95", duration(minute.inter_token_ms.p95)],
    ["Cache hit rate", percent(minute.hit_rate)],
    ["Handed off", percent(minute.split_rate)],
    ["Refused / failed", `${number(minute.refusals)} / ${number(minute.failures)}`],
    ["Waiting at routers", number(waiting)],
  ].map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value)));
}

function poolHeading(pool, title, ready) {
  const wanted = `, ${pool.wanted_replicas} wanted (${pool.min_replicas} to ${pool.max_replicas})`;
  const size = `${ready} ready${pool.wanted_replicas == null ? "" : wanted}`;
  return [
    heading(element("h2", pool.role, title), element("span", "", size), stateLabel(pool.state)),
    element("small", "", pool.reason),
  ];
}

function poolCard(pool, workers) {
  const rows = workers
    .filter((worker) => worker.pool === pool.name)
    .map((worker) => [
      worker.id,
      worker.node,
      stateLabel(worker.state),
      number(worker.active_requests),
      number(worker.queued_tokens),
      kvBar(worker),
      number(worker.leases),
      number(worker.preemptions),
    ]);
  const headings = [
    "Worker", "Node", "State", "Requests", "Queued tokens", "KV use", "Leases", "Preempted",
  ];
  const title = pool.name === pool.role ? pool.name : `${pool.name} (${pool.role})`;
  const body = rows.length ? [table(headings, rows)] : [];
  return element("section", "", ...poolHeading(pool, title, pool.ready_workers), ...body);
}

function kvBar({ used_blocks: used, cached_blocks: cached, total_blocks: total }) {
  // Blocks in use may be cached too, so the pale part is the least that is cached and idle.
  const parts = Object.entries({ used, cached: Math.max(0, cached - used) }).map(([kind, blocks]) => {
    const part = element("span", kind);
    part.style.width = `${(100 * blocks) / total}%`;
    return part;
  });
  const cell = element("span", "", element("span", "bar", ...parts), percent(used / total));
  cell.title = `${number(used)} in use and ${number(cached)} cached, of ${number(total)} blocks`;
  return cell;
}

function routersCard({ router_pool: pool, routers }) {
  const names = routers.map((router) => `${router.id} on ${router.node}`).sort();
  const list = element("p", "", element("small", "", names.join(" · ")));
  return element("section", "", ...poolHeading(pool, "routers", pool.ready_routers), list);
}

function pathsCard(paths) {
  const rows = paths.map((path) => [
    element("time", "", clock(path.unix_time_s)),
    element("span", path.prefill_worker ? "prefill" : "faint", path.prefill_worker ?? "local"),
    path.transport
      ? `${number(path.transferred_tokens)} tokens over ${path.transport}, ${duration(path.transfer_ms)}`
      : "–",
    element("span", "decode", path.decode_worker ?? "–"),
    number(path.migrations),
  ]);
  const body = rows.length
    ? table(["Ended", "Prefill", "KV moved", "Decode", "Migrations"], rows)
    : element("small", "", "No request has ended yet.");
  return element("section", "", element("h2", "", "Latest hand-offs"), body);
}

function decisions(oldestFirst) {
  const rows = oldestFirst.slice(-DECISIONS_SHOWN).reverse().map((each) => [
    element("time", "", clock(each.unix_time_s)),
    `${each.pool} ${each.from_replicas} → ${each.to_replicas}`,
    each.reason,
  ]);
  const body = rows.length ? table(["Time", "Change", "Why"], rows) : element("small", "", "None yet.");
  return [element("h2", "", "Scaling decisions"), body];
}
