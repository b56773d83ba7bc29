"""What a router can ask of whatever runs the cluster. None of it is on a request's path."""

from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class PoolTarget:
    """The scaling target of a pool, or of the routers under the name `router`."""

    min_replicas: int
    max_replicas: int
    wanted_replicas: int
    # Why the scaling policy wants that many replicas.
    reason: str = ""
    # Why some replicas have not started, such as a node type that is unavailable.
    problem: str = ""


@dataclass(frozen=True)
class Decision:
    unix_time_s: float
    pool: str
    from_replicas: int
    to_replicas: int
    reason: str


@dataclass(frozen=True)
class RoleChange:
    unix_time_s: float
    pool: str
    worker: str
    from_role: str
    to_role: str
    reason: str


@dataclass(frozen=True)
class Scaling:
    targets: dict[str, PoolTarget] = field(default_factory=dict)
    # The latest ones, oldest first.
    decisions: list[Decision] = field(default_factory=list)
    role_changes: list[RoleChange] = field(default_factory=list)


class ControlPlane(Protocol):
    async def routers(self) -> list[dict[str, Any]]:
        """Each router's `id`, `node` and `pid`, and whatever its server's `start` returned."""

    def scaling(self) -> Scaling:
        """The last known targets, which are kept while the control plane is unreachable."""

    def config_problems(self) -> list[str]:
        """Why the latest configuration is not in force. Empty if it is."""
