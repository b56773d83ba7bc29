"""How a decode worker batches and admits, and what its pool scales on."""

from protocol.demand import Backlog, Capacity, Flow, PoolUsage, prompt_workers
from protocol.worker_pb2 import Load
from worker.engines.interface import EngineInfo
from worker.settings import Batching, RoleName

# The queue may want this many times the KV cache. An order at its end then waits for as many full
# batches of replies to finish.
MAX_QUEUED_KV_CACHES = 8
# An objective that a step barely meets is not worth more than ten times the busy workers.
MOST_STEP_SHARE = 0.9


class DecodeRole:
    name: RoleName = "decode"
    # Every stream waits out a step, so a local prefill gets only a small part of each.
    batching = Batching(step_tokens=2048, max_sequences=512)

    def has_room(self, load: Load, info: EngineInfo) -> bool:
        """Decode is bound by memory, so its queue is bounded in blocks."""
        return load.wanted_blocks < MAX_QUEUED_KV_CACHES * info.total_blocks

    def usage(
        self, flow: Flow, backlog: Backlog, capacity: Capacity, tpot_ms: float | None
    ) -> PoolUsage:
        """The most of what it holds now, and of what the flow will come to in a steady state.

        Prompts and the reading of contexts take `busy` workers however they are batched. In the
        time that is left, each worker takes steps: enough of them that its streams fit its KV
        and its batch, and get their tokens in time.
        """
        prompts = prompt_workers(flow, backlog, capacity)
        busy = prompts + flow.context_tokens * capacity.context_token_s
        steps = capacity.fewest_steps(flow, busy, tpot_ms)
        workers = busy + steps.per_s * steps.step_s
        # No number of workers meets an objective that an empty step misses.
        if tpot_ms is not None and (step_share := steps.step_s * 1e3 / tpot_ms) < 1:
            workers = max(workers, busy / (1 - min(step_share, MOST_STEP_SHARE)))
        rates = f"{flow.output_tokens:,.0f} output tokens/s"
        if prompts:
            rates += f" and {flow.prompt_tokens:,.0f} uncached prompt tokens/s"
        return max(
            PoolUsage(workers, rates),
            PoolUsage(
                backlog.kv_tokens / capacity.kv_tokens,
                f"KV for {backlog.kv_tokens:,.0f} tokens in use or awaited",
            ),
            PoolUsage(
                backlog.streams / capacity.max_sequences,
                f"{backlog.streams:,.0f} requests running or waiting",
            ),
            key=lambda usage: usage.workers,
        )
