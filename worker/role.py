"""What sets a prefill worker apart from a decode worker. Either can serve any order."""

from typing import Protocol

from protocol.demand import Backlog, Capacity, Flow, PoolUsage
from protocol.worker_pb2 import Load
from worker.engines.interface import EngineInfo
from worker.settings import Batching, RoleName


class Role(Protocol):
    @property
    def name(self) -> RoleName: ...

    @property
    def batching(self) -> Batching:
        """The limits of a step, for a pool that sets none."""

    def has_room(self, load: Load, info: EngineInfo) -> bool:
        """Whether one more order may join the queue."""

    def usage(
        self, flow: Flow, backlog: Backlog, capacity: Capacity, tpot_ms: float | None
    ) -> PoolUsage:
        """How many workers the load needs, which is what the role's pool scales on."""
