"""Policies that ignore the caches, to measure `kv` against."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import count

from router.fleet.group import Group
from router.fleet.worker_view import WorkerView
from router.placement.placement import Holders, Placement, allowed
from router.placement.request import PlacementRequest
from router.settings import Policy


class Baseline(Placement, ABC):
    """Picks one worker of each role by a rule. The cost model only decides whether to split."""

    fetches_prefixes = False

    @abstractmethod
    def _pick(self, request: PlacementRequest, workers: list[WorkerView]) -> WorkerView: ...

    def _shortlist(
        self, request: PlacementRequest, groups: Sequence[Group], holders: Holders
    ) -> dict[Group, list[WorkerView]]:
        group_of = {worker: group for group in groups for worker in allowed(group.ready, request)}
        worker = self._pick(request, list(group_of))
        return {group_of[worker]: [worker]}


class RoundRobin(Baseline):
    @cached_property
    def _turns(self) -> "dict[str, count[int]]":
        return {"prefill": count(), "decode": count()}

    def _pick(self, request: PlacementRequest, workers: list[WorkerView]) -> WorkerView:
        return workers[next(self._turns[workers[0].hello.role]) % len(workers)]


class LeastLoaded(Baseline):
    def _pick(self, request: PlacementRequest, workers: list[WorkerView]) -> WorkerView:
        self._rng.shuffle(workers)
        return min(workers, key=lambda worker: worker.requests)


POLICIES: dict[Policy, type[Placement]] = {
    "kv": Placement,
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
}
