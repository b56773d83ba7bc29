"""How a prefill worker batches and admits, and what its pool scales on."""

from protocol.demand import Backlog, Capacity, Flow, PoolUsage, prompt_workers
from protocol.worker_pb2 import Load
from worker.engines.interface import EngineInfo
from worker.settings import Batching, RoleName

# About 20 s of work for an H100 on an 8B model; a request behind more is better refused.
MAX_QUEUED_TOKENS = 1 << 20


class PrefillRole:
    name: RoleName = "prefill"
    # No stream waits on these steps, so they are as large as still raises throughput.
    batching = Batching(step_tokens=8192, max_sequences=256)

    def has_room(self, load: Load, info: EngineInfo) -> bool:
        """Prefill is bound by compute, so its queue is bounded in tokens."""
        return load.queued_tokens < MAX_QUEUED_TOKENS

    def usage(
        self, flow: Flow, backlog: Backlog, capacity: Capacity, tpot_ms: float | None
    ) -> PoolUsage:
        return PoolUsage(
            prompt_workers(flow, backlog, capacity),
            f"{flow.prompt_tokens:,.0f} uncached prompt tokens/s "
            f"and {backlog.queued_tokens:,.0f} queued",
        )
