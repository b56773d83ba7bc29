"""The planner's engine: the real scheduler with no model, running like steps as one stride.

Most steps only add a token to each stream. An hour of them, one by one, would take ten minutes.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat

from kvtransfer.exchange import Exchange
from protocol.worker_pb2 import TokenLogprobs
from worker.engines.interface import Report
from worker.engines.paged.engine import PagedEngine
from worker.engines.paged.runner import Chunk, Drawn, RunnerInfo, StepWork, TokenHistory
from worker.engines.paged.scheduler import Scheduler, StepPlan
from worker.engines.paged.stepper import lead_s
from worker.engines.sim.host import SimHostMemory
from worker.engines.sim.sizes import pool_blocks, prefix_sharing, token_bytes
from worker.settings import EngineSpec

# Routers hear nothing new from a worker during a stride.
_LONGEST_STRIDE_S = 0.4
# Routers therefore see stale free blocks, so a stride may use only this share of them.
_MOST_UNHEARD_SHARE = 0.02


class _NoMemory:
    address = 0
    gpu_index = None

    def __init__(self, total_blocks: int, block_bytes: int) -> None:
        self.total_blocks = total_blocks
        self.block_bytes = block_bytes

    def read(self, block: int) -> bytes:
        return b""

    def write(self, block: int, data: bytes) -> None:
        pass


class _TimedRunner:
    """Sleeps for each step's predicted time, and always samples token 0."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec

    async def open(self) -> RunnerInfo:
        spec = self._spec
        memory = _NoMemory(pool_blocks(spec), token_bytes(spec) * spec.block_tokens)
        return RunnerInfo(
            memory,
            "none",
            vocab_size=1 << 32,
            host=SimHostMemory.of(spec, None),
            expert_fraction=spec.timing.expert_fraction,
            prefix_sharing=prefix_sharing(spec),
        )

    async def prepare(self, history: TokenHistory) -> None:
        pass

    async def run(self, chunks: Sequence[Chunk]) -> Drawn:
        await asyncio.sleep(self._spec.timing.step_s(StepWork.of(chunks)))
        return Drawn([0] * len(chunks))

    def close(self) -> None:
        pass


class _FastForwardScheduler(Scheduler):
    def longest_stride(self, plan: StepPlan, most_steps: int) -> int:
        """How many times the planned step can run with nothing else happening."""
        if self._prefilling or len(plan.sequences) > self.pool.free_blocks:
            return 1
        unheard_tokens = int(_MOST_UNHEARD_SHARE * self.pool.free_blocks * self._block_tokens)
        # No sequence then needs more than the one block that admission leaves for it.
        steps = min(most_steps, self._block_tokens, unheard_tokens // len(plan.sequences))
        for sequence in plan.sequences:
            is_starting = sequence.start is not None or sequence.prefill_only
            steps = min(steps, 1 if is_starting else sequence.max_length - len(sequence.tokens))
        return max(1, steps)

    def fast_forward(
        self, plan: StepPlan, steps: int
    ) -> list[tuple[int, int, TokenLogprobs | None]]:
        """The tokens of that many runs of the planned step, which is still to be applied."""
        tokens = Report().tokens
        for sequence in plan.sequences if steps else ():
            if sequence.ended:
                continue
            if len(sequence.tokens) + steps > len(sequence.blocks) * self._block_tokens:
                if not self.pool.free_blocks:
                    continue
                sequence.blocks += self.pool.allocate(1)
            sequence.tokens.extend(repeat(0, steps))
            sequence.computed += steps
            self._context_tokens += steps
            tokens += [(sequence.order_id, 0, None)] * steps
        return tokens

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)


class FastForwardEngine(PagedEngine):
    """Like `builtin`, it plans each step before the last has ended, so a late order misses it."""

    scheduler_type = _FastForwardScheduler
    _scheduler: _FastForwardScheduler

    def __init__(self, spec: EngineSpec, exchange: Exchange) -> None:
        super().__init__(spec, exchange, _TimedRunner(spec))
        self._ahead: StepPlan | None = None
        # Whether something has happened since `_ahead` was planned that the next plan may show.
        self._is_outdated = False

    def _plan(self) -> StepPlan | None:
        return self._ahead or self._scheduler.plan()

    async def _step(self, plan: StepPlan) -> Report:
        timing, work = self._spec.timing, self._timer.work_of(plan.chunks)
        step_s, steps = max(timing.step_s(work), 1e-9), 1
        if not work.prefill_tokens and not (self._ahead and self._is_outdated):
            steps = self._scheduler.longest_stride(plan, int(_LONGEST_STRIDE_S / step_s))
        if steps > 1:
            halfway_tokens = work.context_tokens + work.streams * (steps - 1) // 2
            work = work._replace(context_tokens=halfway_tokens)
            step_s = max(timing.step_s(work), 1e-9)
        self._timer.begin(work)
        began_s = self._clock()
        steps = await self._until_next_plan(steps, step_s)
        earlier_tokens = self._scheduler.fast_forward(plan, steps - 1)
        self._has_work.clear()
        self._ahead = self._scheduler.plan()
        await asyncio.sleep(began_s + steps * step_s - self._clock())
        self._timer.end(work, steps)
        cancelled = {each.order_id for each in plan.sequences if each.ended}
        if cancelled:
            earlier_tokens = [each for each in earlier_tokens if each[0] not in cancelled]
        report = self._scheduler.apply(Drawn([0] * len(plan.chunks)))
        report.tokens += earlier_tokens
        may_admit = self._scheduler.has_waiting and bool(
            cancelled or report.endings or work.prefill_tokens
        )
        self._is_outdated = may_admit or self._has_work.is_set()
        return report

    async def _until_next_plan(self, steps: int, step_s: float) -> int:
        """Returns the stride's steps: fewer, if anything happens that could change a plan."""
        origin_s = self._clock() - lead_s(step_s)
        if steps > 1:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(origin_s + steps * step_s):
                    await self._has_work.wait()
            steps = min(steps, math.floor((self._clock() - origin_s) / step_s + 1e-6) + 1)
        if (wait_s := origin_s + steps * step_s - self._clock()) > 1e-9:
            await asyncio.sleep(wait_s)
        return steps
