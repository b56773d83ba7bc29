"""Decides which workers of each `role: auto` pool prefill. It does no I/O.

Workers keep their own roles, and routers report them. The policy only asks for changes, so a new
policy can take over at any moment.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cluster.autoscaling.role_model import RoleModel
from cluster.autoscaling.role_tracker import RoleTracker
from cluster.autoscaling.rules import Rules
from protocol.demand import Backlog, Demand, Flow, Member, PoolDemand
from worker.settings import RoleName

# A change that the routers have not confirmed by then is given up, and may be decided again.
_CONFIRM_S = 15


class RoleVerdict(NamedTuple):
    pool: str
    worker: str
    from_role: RoleName
    to_role: RoleName
    reason: str


class RolePolicy:
    def __init__(self) -> None:
        self._trackers: dict[str, RoleTracker] = defaultdict(RoleTracker)
        # By worker id, the role that it has been asked to take and when that is given up.
        self._pending: dict[str, tuple[RoleName, float]] = {}

    @property
    def requested_roles(self) -> dict[str, RoleName]:
        """By worker id, the changes that not every router has seen yet."""
        return {worker: role for worker, (role, _) in self._pending.items()}

    def recall(self, at_s: float, pool: str, to_role: str) -> None:
        """Tells it of a change that an earlier policy made, so that it is not hastily undone."""
        self._trackers[pool].note_change(at_s, is_to_prefill=to_role == "prefill")

    def decide(self, now_s: float, rules: Rules, reports: Sequence[Demand]) -> list[RoleVerdict]:
        """The new changes. `reports` holds the latest report from each router."""
        self._drop_confirmed(now_s, reports)
        verdicts = []
        for model_rules in rules.by_model().values():
            for name, shape in model_rules.pools.items():
                views = [report.pools[name] for report in reports if name in report.pools]
                if shape.role == "auto" and views:
                    verdicts += self._decide_pool(now_s, model_rules, name, views)
        for each in verdicts:
            self._pending[each.worker] = each.to_role, now_s + _CONFIRM_S
        return verdicts

    def for_scaling(self, now_s: float, reports: Sequence[Demand]) -> list[Demand]:
        """The reports without the backlog of any pool whose roles are wrong, or just were.

        New roles clear such a backlog long before a new worker could. Traffic that is too much for
        any division of the workers still makes the pool grow.
        """
        unsettled = {name for name, each in self._trackers.items() if each.is_unsettled(now_s)}

        def cleared(name: str, view: PoolDemand) -> PoolDemand:
            return replace(view, held=Backlog(), backlog=Backlog()) if name in unsettled else view

        return [
            replace(
                report, pools={name: cleared(name, view) for name, view in report.pools.items()}
            )
            for report in reports
        ]

    def _drop_confirmed(self, now_s: float, reports: Sequence[Demand]) -> None:
        unconfirmed = {
            member.id
            for report in reports
            for view in report.pools.values()
            for member in view.members
            if member.id in self._pending and member.role != self._pending[member.id][0]
        }
        self._pending = {
            worker: (role, until_s)
            for worker, (role, until_s) in self._pending.items()
            if worker in unconfirmed and now_s < until_s
        }

    def _decide_pool(
        self, now_s: float, rules: Rules, pool: str, views: Sequence[PoolDemand]
    ) -> list[RoleVerdict]:
        widest, requested = max(views, key=lambda view: view.workers), self.requested_roles
        members = [replace(m, role=requested.get(m.id, m.role)) for m in widest.members]
        if not members or widest.capacity is None:
            return []
        flow = Flow(*map(sum, zip(*(view.flow for view in views), strict=True)))
        model = RoleModel(flow, widest.capacity, rules.split, rules.tpot_ms)
        workers, prefill = len(members), sum(each.role == "prefill" for each in members)
        allowed, tracker = _allowed_counts(rules, workers), self._trackers[pool]
        if prefill not in allowed:
            wanted = min(max(prefill, allowed[0]), allowed[-1])
            return _reassign(pool, members, wanted - prefill, _rule(rules, wanted > prefill))
        utilizations = {count: model.utilization(count, workers - count) for count in allowed}
        wanted = tracker.wish(now_s, workers, prefill, utilizations)
        if wanted == prefill:
            return []
        tracker.note_change(now_s, is_to_prefill=wanted > prefill)
        reason = (
            f"With {wanted} prefill and {workers - wanted} decode workers, the traffic takes "
            f"{utilizations[wanted]:.0%} of the pool's capacity instead of "
            f"{utilizations[prefill]:.0%} ({model.describe_traffic()})"
        )
        return _reassign(pool, members, wanted - prefill, reason)


def _allowed_counts(rules: Rules, workers: int) -> range:
    """Of prefill workers. One worker always decodes."""
    if rules.split == "never":
        return range(1)
    has_prefill_pool = any(shape.role == "prefill" for shape in rules.pools.values())
    return range(int(rules.split == "always" and workers > 1 and not has_prefill_pool), workers)


def _rule(rules: Rules, is_to_prefill: bool) -> str:
    if is_to_prefill or rules.split == "never":
        need = "a" if is_to_prefill else "no"
        return f"router.split is {rules.split}, so the pool needs {need} prefill worker"
    return "The pool has no decode worker that is ready"


def _reassign(pool: str, members: Sequence[Member], change: int, reason: str) -> list[RoleVerdict]:
    """Takes the workers with the fewest requests, since those finish in the other role's steps."""
    from_role: RoleName = "decode" if change > 0 else "prefill"
    to_role: RoleName = "prefill" if change > 0 else "decode"
    able = sorted((m for m in members if m.role == from_role), key=lambda m: (m.requests, m.id))
    return [RoleVerdict(pool, each.id, from_role, to_role, reason) for each in able[: abs(change)]]
