"""The planner's engine: the real one, less the model, taking steps that are alike in one stride.

Most steps only add a token to each stream. An hour of them, one by one, would take ten minutes.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat

from kvtransfer.exchange import Exchange
from worker.engines.interface import Report
from worker.engines.paged.engine import PagedEngine
from worker.engines.paged.runner import Chunk, Drawn, History, RunnerInfo, StepWork
from worker.engines.paged.scheduler import Plan, Scheduler
from worker.engines.sim.host import SimHostMemory
from worker.engines.sim.sizes import pool_blocks, token_bytes
from worker.settings import EngineSpec

# Routers hear nothing new from a worker during a stride.
_LONGEST_STRIDE_S = 0.4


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
    """It takes its time, and always draws token 0."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec

    async def open(self) -> RunnerInfo:
        spec = self._spec
        memory = _NoMemory(pool_blocks(spec), token_bytes(spec) * spec.block_tokens)
        return RunnerInfo(memory, "none", vocab_size=1 << 32, host=SimHostMemory.of(spec, None))

    async def prepare(self, history: History) -> None:
        pass

    async def run(self, chunks: Sequence[Chunk]) -> Drawn:
        await asyncio.sleep(self._spec.timing.step_s(StepWork.of(chunks)))
        return Drawn([0] * len(chunks))

    def close(self) -> None:
        pass


class _CoastingScheduler(Scheduler):
    def longest_stride(self, plan: Plan, most_steps: int) -> int:
        """How many times the planned step can run with nothing else happening."""
        if self._prefilling or len(plan.sequences) > self.pool.free_blocks:
            return 1
        # No sequence then needs more than the one block that admission leaves for it.
        steps = min(most_steps, self._block_tokens)
        for sequence in plan.sequences:
            is_starting = sequence.start is not None or sequence.hand_off
            steps = min(steps, 1 if is_starting else sequence.max_length - len(sequence.tokens))
        return max(1, steps)

    def apply_stride(self, plan: Plan, steps: int) -> Report:
        earlier = Report().tokens
        for sequence in plan.sequences if steps > 1 else ():
            if sequence.ended:
                continue
            if len(sequence.tokens) + steps - 1 > len(sequence.blocks) * self._block_tokens:
                if not self.pool.free_blocks:
                    continue
                sequence.blocks += self.pool.allocate(1)
            sequence.tokens.extend(repeat(0, steps - 1))
            sequence.computed += steps - 1
            self._context_tokens += steps - 1
            earlier += [(sequence.order_id, 0, None)] * (steps - 1)
        report = self.apply(Drawn([0] * len(plan.chunks)))
        report.tokens += earlier
        return report


class CoastingEngine(PagedEngine):
    scheduler_type = _CoastingScheduler
    _scheduler: _CoastingScheduler

    def __init__(self, spec: EngineSpec, exchange: Exchange) -> None:
        super().__init__(spec, exchange, _TimedRunner(spec))

    async def _step(self, plan: Plan) -> Report:
        timing, work = self._spec.timing, StepWork.of(plan.chunks)
        step_s, steps = max(timing.step_s(work), 1e-9), 1
        if not work.prefill_tokens:
            steps = self._scheduler.longest_stride(plan, int(_LONGEST_STRIDE_S / step_s))
        if steps > 1:
            halfway_tokens = work.context_tokens + work.streams * (steps - 1) // 2
            work = work._replace(context_tokens=halfway_tokens)
            step_s = max(timing.step_s(work), 1e-9)
        self._timer.begin(work)
        began_s = self._clock()
        if steps > 1:
            # Anything that could change the next plan ends the stride with the step under way.
            with suppress(TimeoutError):
                async with asyncio.timeout((steps - 1) * step_s):
                    await self._has_work.wait()
            steps = min(steps, math.floor((self._clock() - began_s) / step_s + 1e-6) + 1)
        await asyncio.sleep(began_s + steps * step_s - self._clock())
        self._timer.end(work, steps)
        return self._scheduler.apply_stride(plan, steps)
