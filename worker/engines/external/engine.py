"""The engine interface over a library that keeps its scheduler and its memory to itself."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ClassVar

from kvtransfer.exchange import Exchange
from protocol.block_keys import blocks_for
from protocol.logs import log
from protocol.model import ModelLimits
from protocol.step_costs import attention_of
from protocol.worker_pb2 import Ending, Load, WorkOrder
from worker.engines.external.cached_keys import CachedKeys
from worker.engines.external.order_run import ExternalRun
from worker.engines.external.report_buffer import ReportBuffer
from worker.engines.external.step_estimator import StepEstimator
from worker.engines.external.threads import DaemonThread
from worker.engines.interface import EngineInfo, Report
from worker.engines.stall import stall_limit_s
from worker.settings import EngineSpec

# Longer than any one prefill: with orders waiting, this much silence is a hung rank.
STALL_TIMEOUT_S = 300.0
SHUTDOWN_TIMEOUT_S = 20.0
# The library may tune a kernel or compile a grammar before a prompt's first token.
_FIRST_OUTPUT_GRACE_S = 20.0


class ExternalEngine(ABC):
    """Each order is a task on the event loop. One thread makes the library's blocking calls."""

    # How messages name the library.
    title: ClassVar[str]
    _index: CachedKeys
    _report_buffer: ReportBuffer

    def __init__(self, spec: EngineSpec, exchange: Exchange) -> None:
        self._spec = spec
        self._exchange = exchange
        self._thread = DaemonThread(spec.name)
        self._runs: dict[int, tuple[ExternalRun, asyncio.Task[None]]] = {}
        # The runs before their first token, and those that decode after it. They are kept apart
        # because `load` is called for every order and frame, and a stream adds only its length.
        self._waiting: set[ExternalRun] = set()
        self._streams: set[ExternalRun] = set()
        self._step_estimator = StepEstimator(time.monotonic)
        # They follow the library until the engine closes.
        self._watchers: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None
        self._is_closed = False
        self._total_blocks = 0
        self._used_blocks = 0
        self._leased_blocks = 0
        self._preemptions = 0
        self._drafted_tokens = self._accepted_draft_tokens = 0
        self._computed_prompt_tokens = 0
        self._busy_since_s = 0.0

    @abstractmethod
    async def _load(self) -> EngineInfo:
        """Loads the model, warms it up and opens the exchange."""

    @abstractmethod
    def _accept(self, order: WorkOrder) -> None:
        """Makes the order's run, and passes it to `_launch`."""

    @abstractmethod
    def _offer(self, order_id: int, tokens: int, state: bytes) -> bytes:
        """Leases the KV that a prefill left in the library, and returns its ticket."""

    @abstractmethod
    async def _shut_down(self) -> None:
        """Stops the library, if it was loaded."""

    async def start(self, report: Callable[[Report], None]) -> EngineInfo:
        self._report_buffer = ReportBuffer(partial(self._publish, report))
        info = await self._load()
        limits = await asyncio.to_thread(lambda: ModelLimits.read(self._spec.model.folder()))
        self._step_estimator = StepEstimator(time.monotonic, limits.expert_fraction)
        self._total_blocks = info.total_blocks
        return info

    def submit(self, order: WorkOrder) -> None:
        report = self._report_buffer.report()
        if self._failure is not None or self._is_closed:
            report.endings.append(_failed(order.order_id))
            return
        if not self._runs:
            self._busy_since_s = time.monotonic()
        self._accept(order)

    def cancel(self, order_id: int) -> None:
        self._report_buffer.retract(order_id)
        if order_id in self._runs:
            self._forget(order_id).cancel()

    def load(self) -> Load:
        self._note_first_tokens()
        meter = self._step_estimator.meter
        load = Load(
            active_requests=len(self._runs),
            used_blocks=min(max(self._used_blocks, self._leased_blocks), self._total_blocks),
            context_tokens=sum(run.length for run in self._streams),
            cached_blocks=len(self._index),
            leases=len(self._exchange.leases),
            computed_prompt_tokens=self._computed_prompt_tokens,
            preemptions=self._preemptions,
            drafted_tokens=self._drafted_tokens,
            accepted_draft_tokens=self._accepted_draft_tokens,
            step_costs=meter.step_costs,
        )
        self._exchange.meter.add_to(load)
        # Counted here, as the library's statistics lag a burst by a step and a poll.
        prompts = 0
        for run in self._waiting:
            load.context_tokens += 0 if run.order.prefill_only else run.length
            prompts += not run.awaits_kv
            expected_tokens = run.order.expected_blocks * self._spec.block_tokens
            new_tokens = max(1, run.given_tokens - max(run.cached_tokens, expected_tokens))
            owed_tokens = 1 if run.awaits_kv else new_tokens
            load.queued_tokens += owed_tokens
            load.queued_attention += attention_of(run.length - owed_tokens, owed_tokens)
            load.wanted_blocks += blocks_for(new_tokens, self._spec.block_tokens)
        load.token_gap_s = meter.token_gap_s(load.context_tokens)
        limit_s = stall_limit_s(
            meter.decode_s(load.context_tokens)
            + meter.prefill_s(load.queued_tokens, load.queued_attention)
        )
        if not self._streams:
            # Only a stream is sure of a token from each step; a prompt may be waiting for blocks.
            has_blocks = 2 * load.used_blocks < self._total_blocks
            limit_s += _FIRST_OUTPUT_GRACE_S if prompts and has_blocks else math.inf
        if self._failure is not None or self._silent_s > limit_s:
            load.state = Load.STUCK
        return load

    def check_health(self) -> None:
        if self._runs and self._silent_s > STALL_TIMEOUT_S:
            self._fail(TimeoutError(f"no output for {self._silent_s:.0f} s"))
        if self._failure is not None:
            raise RuntimeError(f"{self.title} failed: {self._failure}") from self._failure

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        tasks = [self._forget(order_id) for order_id in list(self._runs)] + self._watchers
        for task in tasks:
            task.cancel()
        try:
            async with asyncio.timeout(SHUTDOWN_TIMEOUT_S):
                await asyncio.gather(*tasks, return_exceptions=True)
                await self._shut_down()
        except Exception as error:
            log.warning("%s did not shut down cleanly: %r", self.title, error)
        finally:
            self._thread.stop()

    def _launch(self, run: ExternalRun, on_done: Callable[[], None]) -> None:
        """`on_done` is called when the run has ended, however it ends."""
        self._step_estimator.add(run)
        task = asyncio.create_task(self._run(run))
        task.add_done_callback(lambda _: on_done())
        self._runs[run.order.order_id] = run, task
        self._waiting.add(run)

    def _count_leased(self, tokens: int) -> None:
        """`tokens` have become leased, or have been released if it is negative."""
        blocks = blocks_for(abs(tokens), self._spec.block_tokens)
        self._leased_blocks += blocks if tokens > 0 else -blocks
        self._report_buffer.report()

    def _watch(self, work: Awaitable[None]) -> None:
        """Runs `work` until the engine closes. If it raises, the engine has failed."""

        async def watch() -> None:
            try:
                await work
            except Exception as error:
                self._fail(error)
                self._report_buffer.report()

        self._watchers.append(asyncio.create_task(watch()))

    def _report_block_changes(self, changes: dict[int, bool]) -> None:
        if changes:
            self._report_buffer.report().block_changes.update(changes)

    @property
    def _silent_s(self) -> float:
        return time.monotonic() - max(self._report_buffer.last_output_s, self._busy_since_s)

    def _publish(self, send: Callable[[Report], None], report: Report) -> None:
        if report.tokens:
            self._step_estimator.note_output([run for run, _ in self._runs.values()])
        send(report)

    async def _run(self, run: ExternalRun) -> None:
        try:
            ending = await run.run(self._offer)
        except Exception as error:
            self._fail(error)
        else:
            self._forget(ending.order_id)
            self._report_buffer.report().endings.append(ending)

    def _note_first_tokens(self) -> None:
        for run in [each for each in self._waiting if each.started]:
            self._stop_waiting(run)
            if not run.order.prefill_only:
                self._streams.add(run)

    def _stop_waiting(self, run: ExternalRun) -> None:
        self._waiting.remove(run)
        self._computed_prompt_tokens += run.computed_prompt_tokens

    def _forget(self, order_id: int) -> asyncio.Task[None]:
        run, task = self._runs.pop(order_id)
        if run in self._waiting:
            self._stop_waiting(run)
        self._streams.discard(run)
        self._step_estimator.forget(run)
        if not self._runs:
            self._step_estimator.meter.forget_gaps()
        return task

    def _fail(self, error: Exception) -> None:
        """The health check now gets this worker replaced, and routers resume its streams."""
        if self._failure is None:
            log.error("%s failed", self.title, exc_info=error)
            self._failure = error
        for order_id in list(self._runs):
            self._forget(order_id).cancel()
            self._report_buffer.report().endings.append(_failed(order_id))


def _failed(order_id: int) -> Ending:
    return Ending(order_id=order_id, reason=Ending.FAILED, detail="the engine failed")
