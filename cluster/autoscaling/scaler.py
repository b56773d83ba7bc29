"""The scaling policy. It does no I/O, so Serve's controller and the planner run the same one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cluster.autoscaling.model_usage import UsageByModel
from cluster.autoscaling.rules import Rules, Size
from cluster.autoscaling.sharing import Claim, share_gpus
from cluster.autoscaling.tracker import Tracker
from protocol.demand import Demand, PoolUsage
from router.control.pools import ROUTERS

# How often `decide` is to be called.
DECISION_INTERVAL_S = 1


class Verdict(NamedTuple):
    replicas: int
    reason: str


class Scaler:
    def __init__(self) -> None:
        self._model = UsageByModel()
        self._trackers: dict[str, Tracker] = defaultdict(Tracker)

    def decide(
        self, now_s: float, rules: Rules, sizes: Mapping[str, Size], reports: Sequence[Demand]
    ) -> dict[str, Verdict]:
        """`reports` holds the latest report from each router that has reported recently."""
        for name, size in sizes.items():
            self._trackers[name].note_size(now_s, size)
        stalled = [name for name in sizes if self._trackers[name].is_stalled]
        usages = self._model.measure(rules, sizes, reports, stalled)
        all_reported = ROUTERS not in sizes or len(reports) >= sizes[ROUTERS].running
        claims, wishes = {}, {}
        for name, size in sizes.items():
            tracker, wish = self._trackers[name], size.target
            if name in usages:
                tracker.note_usage(now_s, usages[name].workers, rules.settings.downscale_delay_s)
            if name not in usages or not all_reported:
                tracker.note_gap()
            if name in usages:
                wish = tracker.wish(now_s, size, rules.settings)
            wishes[name] = wish
            claims[name] = Claim(
                size=size,
                wish=min(max(wish, size.min_replicas), size.max_replicas),
                worker_gpus=rules.pools[name].worker_gpus if name in rules.pools else 0,
                usage=tracker.expected,
                peak=tracker.peak,
                is_stalled=tracker.is_stalled,
                model=rules.pools[name].model if name in rules.pools else "",
            )
        counts = share_gpus(claims, rules.settings.max_gpus or math.inf)
        return {
            name: Verdict(
                count,
                self._explain(rules, name, usages.get(name), claims[name], count)
                + _limit(wishes[name], claims[name], count),
            )
            for name, count in counts.items()
        }

    def _explain(
        self, rules: Rules, name: str, usage: PoolUsage | None, claim: Claim, count: int
    ) -> str:
        size, tracker = claim.size, self._trackers[name]
        if size.min_replicas == size.max_replicas:
            return "Autoscaling is off, because min_replicas equals max_replicas"
        if usage is None:
            return "Load is not known yet, so the replica count is unchanged"
        unit = "routers" if name == ROUTERS else "workers"
        if name in rules.pools and rules.pools[name].workers_per_replica > 1:
            unit = "replicas"
        reason = f"Load needs {usage.workers:.1f} {unit} ({usage.cause})"
        if count > size.target and tracker.expected > usage.workers + 0.05:
            return f"{reason}; the recent trend points to {tracker.expected:.1f}"
        if count < size.target or tracker.peak > usage.workers + 0.5:
            return f"{reason}; the recent peak needed {tracker.peak:.1f}"
        return reason


def _limit(wish: int, claim: Claim, count: int) -> str:
    if count < claim.wish:
        return f"; {claim.wish} replicas are wanted, but autoscaling.max_gpus allows {count}"
    return f"; {wish} replicas are wanted, but max_replicas is {count}" if wish > count else ""
