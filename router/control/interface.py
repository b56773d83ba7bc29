"""What a router can ask of whatever runs the cluster. None of it is on a request's path."""

from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class PoolTarget:
    """For a pool, or for the routers under the name `router`."""

    min_replicas: int
    max_replicas: int
    wanted_replicas: int
    # Why so many are wanted.
    reason: str = ""
    # Why some have not come, such as a kind of node that is not to be had.
    problem: str = ""


@dataclass(frozen=True)
class Decision:
    unix_time_s: float
    pool: str
    from_replicas: int
    to_replicas: int
    reason: str


@dataclass(frozen=True)
class Scaling:
    targets: dict[str, PoolTarget] = field(default_factory=dict)
    # The latest ones, oldest first.
    decisions: list[Decision] = field(default_factory=list)


class ControlPlane(Protocol):
    async def routers(self) -> list[dict[str, Any]]:
        """Each router's `id`, `node` and `pid`, and whatever its server's `start` returned."""

    def scaling(self) -> Scaling:
        """As last heard. It is kept while the control plane cannot be reached."""
