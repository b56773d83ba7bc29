"""The engine interface over TensorRT-LLM, whose events and statistics have to be polled."""

import asyncio
import time
from functools import partial

from kvtransfer.exchange import Exchange
from protocol.errors import SetupError
from protocol.tokens import order_length
from protocol.worker_pb2 import WorkOrder
from worker.engines.external.engine import ExternalEngine
from worker.engines.interface import EngineInfo
from worker.engines.trtllm.block_index import BlockIndex
from worker.engines.trtllm.order_run import OrderRun
from worker.engines.trtllm.runtime import Runtime
from worker.settings import EngineSpec

# As often as routers are sent events and load.
POLL_INTERVAL_S = 0.05
# A reader ends a lease before it copies, so a worker that stops gives the last copy this long.
LAST_COPY_S = 1.0
_CAPACITY_TIMEOUT_S = 30.0


class TrtllmEngine(ExternalEngine):
    title = "TensorRT-LLM"
    _index: BlockIndex

    def __init__(self, spec: EngineSpec, exchange: Exchange) -> None:
        super().__init__(spec, exchange)
        self._runtime: Runtime | None = None
        self._index = BlockIndex(spec.block_tokens, time.monotonic)
        self._copies_end_s = 0.0

    async def _load(self) -> EngineInfo:
        spec = self._spec
        self._runtime = runtime = await self._thread.call(
            partial(Runtime, spec, self._exchange.settings)
        )
        await self._thread.call(runtime.warm_up)
        self._total_blocks = await self._read_capacity(runtime)
        await self._exchange.open(runtime.layout, None)
        self._watch(self._poll(runtime))
        return EngineInfo(
            layout=runtime.layout,
            # The library would keep a request that can never fit waiting for ever.
            max_context_tokens=min(spec.max_context_tokens, self._total_blocks * spec.block_tokens),
            total_blocks=self._total_blocks,
            vocab_size=runtime.vocab_size,
            features=runtime.abilities.features,
            adapters=tuple(runtime.adapters),
        )

    def _accept(self, order: WorkOrder) -> None:
        assert self._runtime is not None
        prompt = self._index.expect(order)
        input_tokens = order_length(order) - bool(order.ticket)
        cached_tokens = self._index.leading_tokens(prompt.chain, input_tokens)
        run = OrderRun(order, cached_tokens, self._runtime, self._exchange, self._report_buffer)
        self._launch(run, partial(self._index.retire, prompt))

    async def _shut_down(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            await asyncio.sleep(self._copies_end_s - time.monotonic())
            await self._thread.call(runtime.shutdown)

    def _forget(self, order_id: int) -> asyncio.Task[None]:
        task = super()._forget(order_id)
        if not self._runs:
            # An idle library takes no steps, so its last statistics would stand for ever.
            self._used_blocks = 0
        return task

    def _offer(self, order_id: int, tokens: int, state: bytes) -> bytes:
        held_tokens = tokens if state else 0
        self._count_leased(held_tokens)
        on_end = partial(self._end_lease, held_tokens)
        return self._exchange.offer(order_id, tokens, on_end, engine_state=state)

    def _end_lease(self, tokens: int) -> None:
        """The library frees the blocks once they are read or time out; it cannot be told to."""
        self._count_leased(-tokens)
        self._copies_end_s = time.monotonic() + LAST_COPY_S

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
        while True:
            polled = await self._thread.call(runtime.poll)
            self._report_block_changes(self._index.apply(polled.events))
            self._drafted_tokens += polled.drafted_tokens
            self._accepted_draft_tokens += polled.accepted_draft_tokens
            if polled.kv_stats and self._runs:
                free_blocks = polled.kv_stats["freeNumBlocks"]
                self._used_blocks = max(self._total_blocks - free_blocks, 0)
                self._report_buffer.report()
            await asyncio.sleep(POLL_INTERVAL_S)
