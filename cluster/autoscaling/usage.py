"""Adds up the routers' reports into how many replicas each pool would keep busy."""

from collections.abc import Collection, Mapping, Sequence

from cluster.autoscaling.role_model import RoleModel
from cluster.autoscaling.rules import Rules, Size
from decode.role import DecodeRole
from prefill.role import PrefillRole
from protocol.demand import Backlog, Capacity, Demand, Flow, PoolUsage
from router.control.pools import ROUTERS

# Beyond this share of a core, tokens begin to queue on a router's event loop.
_FULL_ROUTER_CPU = 0.75
# With `split: auto`, decode workers can prefill a few prompts themselves. A prefill pool may scale
# to zero when its load, in workers, is below the first value, and scales up above the second.
_SLEEP_BELOW, _WAKE_ABOVE = 0.1, 0.3


class UsageModel:
    def __init__(self) -> None:
        # Each pool's last measured capacity, kept even after its last worker has gone.
        self._capacities: dict[str, Capacity] = {}

    def measure(
        self,
        rules: Rules,
        sizes: Mapping[str, Size],
        reports: Sequence[Demand],
        stalled: Collection[str],
    ) -> dict[str, PoolUsage]:
        """The usage of each pool and of the routers. Those with unknown load are left out."""
        if not reports:
            return {}
        cpu = sum(report.cpu_share for report in reports)
        usages = {ROUTERS: PoolUsage(cpu / _FULL_ROUTER_CPU, f"{cpu:.2f} CPU cores in use")}
        pools = [name for name in rules.pools if name in sizes]
        flows, backlogs = {}, {}
        for name in pools:
            flows[name], backlogs[name] = self._add_up(name, reports)
        if not self._capacities:
            return usages
        # Prefill pools first, as they may pass work on to decode pools.
        for name in sorted(pools, key=lambda name: rules.pools[name].role != "prefill"):
            usages[name] = self._usage(rules, name, flows[name], backlogs[name])
            fallback, share = _passed_on(rules, sizes, name, usages[name].workers, name in stalled)
            # A prefill pool is offered whole requests only if no decode pool is long enough.
            if (
                fallback
                and flows[name].output_tokens
                and rules.pools[fallback].role != rules.pools[name].role
            ):
                continue
            if fallback is not None:
                flows[fallback] = flows[fallback].plus(flows[name], share)
                usages[fallback] = self._usage(rules, fallback, flows[fallback], backlogs[fallback])
                if share == 1 and name not in stalled:
                    usages[name] = PoolUsage(
                        0, f"pool {fallback} can prefill the few prompts that arrive"
                    )
        return usages

    def _add_up(self, pool: str, reports: Sequence[Demand]) -> tuple[Flow, Backlog]:
        views = [report.pools[pool] for report in reports if pool in report.pools]
        if not views:
            return Flow(), Backlog()
        widest = max(views, key=lambda view: view.workers)
        if widest.capacity is not None:
            self._capacities[pool] = widest.capacity
        flow = Flow(*map(sum, zip(*(view.flow for view in views), strict=True)))
        backlogs = [widest.backlog, *(view.held for view in views)]
        return flow, Backlog(*map(sum, zip(*backlogs, strict=True)))

    def _usage(self, rules: Rules, pool: str, flow: Flow, backlog: Backlog) -> PoolUsage:
        # A pool that has never had a worker is taken to be like another.
        capacity = self._capacities.get(pool) or next(iter(self._capacities.values()))
        if rules.pools[pool].role == "auto":
            model = RoleModel(flow, capacity, rules.split, rules.tpot_ms)
            return model.usage(backlog, rules.settings.target_utilization)
        decodes = rules.pools[pool].role == "decode" or flow.output_tokens > 0
        role = DecodeRole() if decodes else PrefillRole()
        usage = role.usage(flow, backlog, capacity, rules.tpot_ms)
        # The capacity is that of one rank, and a pool grows by whole replicas.
        return usage._replace(workers=usage.workers / rules.pools[pool].workers_per_replica)


def _passed_on(
    rules: Rules, sizes: Mapping[str, Size], pool: str, workers: float, is_stalled: bool
) -> tuple[str | None, float]:
    """Which other pool is to be sized for some of this one's work, and for what share of it."""
    if not workers:
        return None, 0
    shape, size = rules.pools[pool], sizes[pool]
    others = {n: p for n, p in rules.pools.items() if n != pool and n in sizes}
    reach = size.running if is_stalled else size.max_replicas
    excess = max(0.0, 1 - reach * rules.settings.target_utilization / workers)
    for name, other in others.items():
        # One that has workers gets its share from placement, and so needs no help here.
        is_spare = other.role == shape.role and not sizes[name].running
        if excess and is_spare and other.max_context_tokens >= shape.max_context_tokens:
            return name, excess
    decoders = [name for name, other in others.items() if other.role != "prefill"]
    if shape.role != "prefill" or rules.split != "auto" or not decoders:
        return None, 0
    decoder = max(decoders, key=lambda name: sizes[name].running)
    if not size.min_replicas and workers < (_SLEEP_BELOW if size.target else _WAKE_ABOVE):
        return decoder, 1
    return (decoder, excess) if is_stalled and excess else (None, 0)
