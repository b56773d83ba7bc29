"""The engine interface over TensorRT-LLM, which keeps its scheduler and its memory to itself."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from kvtransfer.exchange import Exchange
from protocol.block_keys import blocks_for
from protocol.errors import SetupError
from protocol.logs import log
from protocol.step_costs import attention_of
from protocol.tokens import order_length
from protocol.worker_pb2 import Ending, Load, WorkOrder
from worker.engines.external.report_buffer import ReportBuffer
from worker.engines.external.step_estimator import StepEstimator
from worker.engines.external.threads import DaemonThread
from worker.engines.interface import EngineInfo, Report
from worker.engines.stall import stall_limit_s
from worker.engines.trtllm.block_index import BlockIndex
from worker.engines.trtllm.order_run import OrderRun
from worker.engines.trtllm.runtime import Runtime
from worker.settings import EngineSpec

# As often as routers are sent events and load.
POLL_INTERVAL_S = 0.05
# Longer than any one prefill: with orders waiting, this much silence is a hung rank.
STALL_TIMEOUT_S = 300.0
SHUTDOWN_TIMEOUT_S = 20.0
# A reader ends a lease before it copies, so a worker that stops gives the last copy this long.
LAST_COPY_S = 1.0
_CAPACITY_TIMEOUT_S = 30.0
# The library may tune a kernel or compile a grammar before a prompt's first token.
_FIRST_OUTPUT_GRACE_S = 20.0


class TrtllmEngine:
    """Each order is a task on the event loop. One thread makes the library's blocking calls."""

    _report_buffer: ReportBuffer

    def __init__(self, spec: EngineSpec, exchange: Exchange) -> None:
        self._spec = spec
        self._exchange = exchange
        self._thread = DaemonThread("trtllm")
        self._runtime: Runtime | None = None
        self._index = BlockIndex(spec.block_tokens, time.monotonic)
        self._runs: dict[int, tuple[OrderRun, asyncio.Task[None]]] = {}
        self._step_estimator = StepEstimator(time.monotonic)
        self._poller: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._total_blocks = 0
        self._used_blocks = 0
        self._drafted_tokens = self._accepted_draft_tokens = 0
        self._leased_blocks = 0
        self._computed_prompt_tokens = 0
        self._busy_since_s = 0.0
        self._copies_end_s = 0.0

    async def start(self, report: Callable[[Report], None]) -> EngineInfo:
        spec = self._spec
        self._report_buffer = ReportBuffer(partial(self._publish, report))
        self._runtime = runtime = await self._thread.call(
            partial(Runtime, spec, self._exchange.settings)
        )
        await self._thread.call(runtime.warm_up)
        self._total_blocks = await self._read_capacity(runtime)
        await self._exchange.open(runtime.layout, None)
        self._poller = asyncio.create_task(self._poll(runtime))
        return EngineInfo(
            layout=runtime.layout,
            # The library would keep a request that can never fit waiting for ever.
            max_context_tokens=min(spec.max_context_tokens, self._total_blocks * spec.block_tokens),
            total_blocks=self._total_blocks,
            vocab_size=runtime.vocab_size,
            features=runtime.abilities.features,
            adapters=tuple(runtime.adapters),
        )

    def submit(self, order: WorkOrder) -> None:
        report = self._report_buffer.report()
        if self._failure is not None or self._runtime is None:
            report.endings.append(_failed(order.order_id))
            return
        if not self._runs:
            self._busy_since_s = time.monotonic()
        prompt = self._index.expect(order)
        cached_tokens = self._index.cached_tokens(prompt, order_length(order) - bool(order.ticket))
        run = OrderRun(order, cached_tokens, self._runtime, self._exchange, self._report_buffer)
        self._step_estimator.add(run)
        task = asyncio.create_task(self._run(run))
        task.add_done_callback(lambda _: self._index.retire(prompt))
        self._runs[order.order_id] = run, task

    def cancel(self, order_id: int) -> None:
        self._report_buffer.retract(order_id)
        if order_id in self._runs:
            self._forget(order_id).cancel()

    def load(self) -> Load:
        meter = self._step_estimator.meter
        load = Load(
            active_requests=len(self._runs),
            used_blocks=min(max(self._used_blocks, self._leased_blocks), self._total_blocks),
            cached_blocks=len(self._index),
            leases=len(self._exchange.leases),
            computed_prompt_tokens=self._computed_prompt_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_draft_tokens=self._accepted_draft_tokens,
            step_costs=meter.step_costs,
        )
        self._exchange.meter.add_to(load)
        # Counted here, as the library's statistics lag a burst by a step and a poll.
        streams = prompts = 0
        for run, _ in self._runs.values():
            load.computed_prompt_tokens += run.computed_prompt_tokens
            load.context_tokens += 0 if run.order.prefill_only else run.length
            streams += run.started
            prompts += not (run.started or run.awaits_kv)
            if not run.started:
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
        if not streams:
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
            raise RuntimeError(f"TensorRT-LLM failed: {self._failure}") from self._failure

    async def close(self) -> None:
        runtime, self._runtime = self._runtime, None
        tasks = [self._forget(order_id) for order_id in list(self._runs)]
        tasks += [self._poller] if self._poller else []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        try:
            if runtime is not None:
                await asyncio.sleep(self._copies_end_s - time.monotonic())
                async with asyncio.timeout(SHUTDOWN_TIMEOUT_S):
                    await self._thread.call(runtime.shutdown)
        except Exception as error:
            log.warning("TensorRT-LLM did not shut down cleanly: %r", error)
        finally:
            self._thread.stop()

    @property
    def _silent_s(self) -> float:
        return time.monotonic() - max(self._report_buffer.last_output_s, self._busy_since_s)

    def _publish(self, send: Callable[[Report], None], report: Report) -> None:
        if report.tokens:
            self._step_estimator.note_output([run for run, _ in self._runs.values()])
        send(report)

    async def _run(self, run: OrderRun) -> None:
        try:
            ending = await run.run(self._offer)
        except Exception as error:
            self._fail(error)
        else:
            self._forget(ending.order_id)
            self._report_buffer.report().endings.append(ending)

    def _forget(self, order_id: int) -> asyncio.Task[None]:
        run, task = self._runs.pop(order_id)
        self._computed_prompt_tokens += run.computed_prompt_tokens
        self._step_estimator.forget(run)
        if not self._runs:
            # An idle library takes no steps, so its last statistics would stand for ever.
            self._used_blocks = 0
            self._step_estimator.meter.forget_gaps()
        return task

    def _fail(self, error: Exception) -> None:
        """The health check now gets this worker replaced, and routers resume its streams."""
        if self._failure is None:
            log.error("TensorRT-LLM failed", exc_info=error)
            self._failure = error
        for order_id in list(self._runs):
            self._forget(order_id).cancel()
            self._report_buffer.report().endings.append(_failed(order_id))

    def _offer(self, order_id: int, tokens: int, state: bytes) -> bytes:
        blocks = blocks_for(tokens, self._spec.block_tokens) if state else 0
        self._leased_blocks += blocks
        on_end = partial(self._end_lease, blocks)
        return self._exchange.offer(order_id, tokens, on_end, engine_state=state)

    def _end_lease(self, blocks: int) -> None:
        """The library frees the blocks once they are read or time out; it cannot be told to."""
        self._leased_blocks -= blocks
        self._copies_end_s = time.monotonic() + LAST_COPY_S
        self._report_buffer.report()

    async def _read_capacity(self, runtime: Runtime) -> int:
        """From the first KV event. Without block reuse there is none, and statistics serve."""
        deadline_s = time.monotonic() + _CAPACITY_TIMEOUT_S
        stated_blocks = 0
        while time.monotonic() < deadline_s:
            polled = await self._thread.call(runtime.poll)
            self._index.apply(polled.events)
            # Statistics count host blocks too, so the event gets one more poll to arrive in.
            if blocks := self._index.gpu_blocks or stated_blocks:
                return blocks
            stated_blocks = polled.kv_stats.get("maxNumBlocks", 0)
            await asyncio.sleep(POLL_INTERVAL_S)
        raise SetupError("TensorRT-LLM reports neither KV events nor statistics; check engine_args")

    async def _poll(self, runtime: Runtime) -> None:
        try:
            while True:
                polled = await self._thread.call(runtime.poll)
                if changes := self._index.apply(polled.events):
                    self._report_buffer.report().block_changes.update(changes)
                self._drafted_tokens += polled.drafted_tokens
                self._accepted_draft_tokens += polled.accepted_draft_tokens
                if polled.kv_stats and self._runs:
                    free_blocks = polled.kv_stats["freeNumBlocks"]
                    self._used_blocks = max(self._total_blocks - free_blocks, 0)
                    self._report_buffer.report()
                await asyncio.sleep(POLL_INTERVAL_S)
        except Exception as error:
            self._fail(error)


def _failed(order_id: int) -> Ending:
    return Ending(order_id=order_id, reason=Ending.FAILED, detail="the engine failed")
