"""Runs the scheduler's steps: each queued behind the one before, or with drafts to verify."""

import asyncio
from collections import deque
from statistics import median_low

from protocol.worker_pb2 import Load
from worker.engines.interface import Report
from worker.engines.paged.runner import Drawn, Runner, RunnerInfo, StepWork
from worker.engines.paged.scheduler import Scheduler, StepPlan
from worker.engines.paged.speculation.speculator import Speculator
from worker.engines.paged.step_timer import StepTimer
from worker.settings import EngineSpec

_LEAD_SHARE = 0.25
_LEAST_LEAD_S = 0.005
# Taking one step's tokens and planning the next cost about as much again as launching it.
_LEAD_LAUNCHES = 2
_RECENT_STEPS = 5


def lead_s(step_s: float, launch_s: float = 0) -> float:
    """How long before a step's end the next is planned.

    Soon enough that the device never waits for the host, and late enough that few orders miss it.
    """
    return min(step_s, max(_LEAST_LEAD_S, _LEAD_SHARE * step_s, _LEAD_LAUNCHES * launch_s))


class Stepper:
    def __init__(
        self,
        spec: EngineSpec,
        scheduler: Scheduler,
        runner: Runner,
        model: RunnerInfo,
        timer: StepTimer,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._overlaps = model.overlaps
        self._timer = timer
        self._speculator = Speculator.of(spec, scheduler.pool, runner, model, timer)
        self._ahead: tuple[StepPlan, asyncio.Task[Drawn]] | None = None
        self._launches_s = deque([0.0], _RECENT_STEPS)

    def plan(self) -> StepPlan | None:
        """The step to pass to `step` next. It may be under way already."""
        return self._ahead[0] if self._ahead else self._scheduler.plan()

    async def step(self, plan: StepPlan) -> Report:
        work, speculator = self._timer.work_of(plan.chunks), self._speculator
        if speculator and not self._ahead and speculator.has_drafts(plan, work):
            return self._scheduler.apply(await speculator.run(plan, work))
        expected_s = self._timer.begin(work)
        if self._overlaps:
            drawn = await self._run_and_queue_next(plan, work, expected_s)
            self._launches_s.append(drawn.launch_s)
        else:
            drawn = await self._runner.run(plan.chunks)
        seconds = self._timer.end(work)
        if speculator and not work.prefill_tokens:
            speculator.policy.record_plain(work.streams, seconds)
        return self._scheduler.apply(drawn)

    def add_to(self, load: Load) -> None:
        if self._speculator:
            load.drafted_tokens = self._speculator.drafted_tokens
            load.accepted_draft_tokens = self._speculator.accepted_tokens

    async def _run_and_queue_next(self, plan: StepPlan, work: StepWork, expected_s: float) -> Drawn:
        _, running = self._ahead or self._launch(plan)
        self._ahead = None
        try:
            await self._queue_next(running, plan, work, expected_s)
            return await running
        except BaseException:
            running.cancel()
            if self._ahead:
                self._ahead[1].cancel()
            raise

    async def _queue_next(
        self, running: asyncio.Task[Drawn], plan: StepPlan, work: StepWork, expected_s: float
    ) -> None:
        wait_s = expected_s - lead_s(expected_s, median_low(self._launches_s))
        await asyncio.wait([running], timeout=wait_s)
        # Drafts follow from this step's tokens, so they have to wait for it.
        must_wait = running.done() or (self._speculator and self._speculator.has_drafts(plan, work))
        if not must_wait and (ahead := self._scheduler.plan()):
            self._ahead = self._launch(ahead)

    def _launch(self, plan: StepPlan) -> tuple[StepPlan, asyncio.Task[Drawn]]:
        return plan, asyncio.create_task(self._runner.run(plan.chunks))
