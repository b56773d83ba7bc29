"""Each pool's ready replicas against its target, for `/v1/cluster` and for the metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from router.control.interface import PoolTarget, Scaling
from router.fleet.fleet import Fleet

# The routers' name among the targets. No pool may have it.
ROUTERS = "router"


@dataclass(frozen=True)
class PoolStatus:
    name: str
    role: str
    ready_replicas: int
    # None until the control plane has been heard from.
    target: PoolTarget | None

    @property
    def state(self) -> Literal["ready", "degraded", "down"]:
        """A pool that has its minimum is ready, even while more replicas are loading."""
        least = self.target.min_replicas if self.target else 1
        if self.ready_replicas >= least and not (self.target and self.target.problem):
            return "ready"
        return "degraded" if self.ready_replicas else "down"


class StartUp:
    """Tells a pool that is still loading its first replicas from one that has lost some."""

    def __init__(self, fleets: Sequence[Fleet]) -> None:
        self._fleets = fleets
        self._have_started: set[str] = set()

    def is_starting(self, pool: PoolStatus) -> bool:
        """False for good once the pool has been ready, or has had an unhealthy worker."""
        gone = [each.hello for fleet in self._fleets for each, _ in fleet.departures.recent()]
        workers = [each for fleet in self._fleets for each in fleet.workers.values()]
        unfit = [each.hello for each in workers if each.state != "ready"]
        if pool.state == "ready" or any(hello.pool == pool.name for hello in gone + unfit):
            self._have_started.add(pool.name)
        return pool.name not in self._have_started and not (pool.target and pool.target.problem)


def pool_statuses(roles: Mapping[str, str], fleet: Fleet, scaling: Scaling) -> list[PoolStatus]:
    ready = Counter(fleet.ready_replicas().values())
    return [PoolStatus(name, roles[name], ready[name], scaling.targets.get(name)) for name in roles]
