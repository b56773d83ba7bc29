"""Measures each model's pools apart, and wakes a model that has scaled to zero."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from cluster.autoscaling.rules import Rules, Size
from cluster.autoscaling.usage import UsageModel
from protocol.demand import Demand, PoolUsage

# The usage of a pool whose capacity no worker has shown yet. It asks for exactly one worker at
# any `target_utilization`.
_WAKING_WORKERS = 0.1


class UsageByModel:
    def __init__(self) -> None:
        # One model's workers say nothing of how fast another's are, and cannot take its work.
        self._models: dict[str, UsageModel] = defaultdict(UsageModel)

    def measure(
        self,
        rules: Rules,
        sizes: Mapping[str, Size],
        reports: Sequence[Demand],
        stalled: Collection[str],
    ) -> dict[str, PoolUsage]:
        usages: dict[str, PoolUsage] = {}
        for key, own in rules.by_model().items():
            usages |= self._models[key].measure(own, sizes, reports, stalled)
            pools = [name for name in own.pools if name in sizes]
            if reports and not any(sizes[name].min_replicas for name in pools):
                usages |= {
                    name: _first_usage(name, reports) for name in pools if name not in usages
                }
        return usages


def _first_usage(pool: str, reports: Sequence[Demand]) -> PoolUsage:
    views = [report.pools[pool] for report in reports if pool in report.pools]
    if waiting := sum(view.held.streams for view in views):
        return PoolUsage(_WAKING_WORKERS, f"{waiting:,.0f} requests wait for the model to wake")
    # A client that gave up waiting is likely to try again.
    if any(view.flow.output_tokens for view in views):
        return PoolUsage(_WAKING_WORKERS, "requests have arrived for the model")
    return PoolUsage(0, "no requests")
