// Draws the card of each pool, and that of the routers.

const DEPARTURES_SHOWN = 5;
const WORKER_HEADINGS = [
  "Worker", "Node", "State", "Requests", "Queued tokens", "KV cache use", "KV leases", "Preempted",
];
const DEPARTURE_NOTES = {
  lost: (when) => `Its connection broke at ${when}, with no warning`,
  stopped: (when) => `Drained, and left at ${when}`,
};

const poolState = (pool) => (pool.starting ? "starting" : pool.state);

function poolHeading(pool, title, ready) {
  const wanted = `, ${pool.wanted_replicas} wanted (${pool.min_replicas} to ${pool.max_replicas})`;
  const size = `${ready} ready${pool.wanted_replicas == null ? "" : wanted}`;
  return [
    heading(element("h2", pool.role, title), element("span", "", size), stateLabel(poolState(pool))),
    element("small", "", pool.reason),
  ];
}

// A router of an earlier release lists no departed workers.
function poolCard(pool, { workers, departed_workers: departed = [] }) {
  const members = (all) => all.filter((worker) => worker.pool === pool.name);
  const rows = [
    ...members(workers).map((worker) => workerRow(worker, pool)),
    ...members(departed).slice(0, DEPARTURES_SHOWN).map(departedRow),
  ];
  const title = pool.name === pool.role ? pool.name : `${pool.name} (${pool.role})`;
  const card = element("section", "", ...poolHeading(pool, title, pool.ready_workers));
  if (rows.length) card.append(table(WORKER_HEADINGS, rows));
  if (members(workers).length) card.append(kvLegend());
  return keyed(`pool ${pool.name}`, card);
}

// Only in a `role: auto` pool can a worker's role differ from that of its card.
function workerName({ id, role }, pool) {
  return role === pool.role ? id : element("span", role, `${id} (${role})`);
}

function workerRow(worker, pool) {
  const cells = [
    workerName(worker, pool),
    worker.node,
    stateLabel(worker.state),
    number(worker.active_requests),
    number(worker.queued_tokens),
    kvBar(worker),
    number(worker.leases),
    number(worker.preemptions),
  ];
  return keyed(worker.id, tableRow(cells));
}

function departedRow(worker) {
  const note = DEPARTURE_NOTES[worker.state](moment(worker.unix_time_s));
  const cells = [worker.id, worker.node, stateLabel(worker.state), note];
  const row = tableRow(cells);
  row.className = "faint";
  row.lastChild.colSpan = WORKER_HEADINGS.length - cells.length + 1;
  return keyed(worker.id, row);
}

function kvBar({ used_blocks: used, cached_blocks: cached, total_blocks: total }) {
  // Blocks in use may be cached too, so the pale part is the least that is cached and idle.
  const parts = Object.entries({ used, cached: Math.max(0, cached - used) }).map(([kind, blocks]) => {
    const part = element("span", kind);
    part.style.width = `${(100 * blocks) / total}%`;
    return part;
  });
  const cell = element("span", "", element("span", "bar", ...parts), percent(used / total));
  cell.title = `${number(used)} in use and ${number(cached)} cached, of ${count(total, "block")}`;
  return cell;
}

function kvLegend() {
  const meanings = { used: "KV in use", cached: "cached for reuse, evictable", free: "free" };
  const entries = Object.entries(meanings).map(([kind, meaning]) =>
    element("span", "", element("span", `bar ${kind}`), meaning));
  return element("small", "legend", ...entries);
}

function routersCard({ router_pool: pool, routers }) {
  const names = routers.map((router) => `${router.id} on ${router.node}`).sort();
  const list = element("p", "", element("small", "", names.join(" · ")));
  const card = element("section", "", ...poolHeading(pool, "routers", pool.ready_routers), list);
  return keyed("routers", card);
}
