"""The engine interface over vLLM's `AsyncLLM`, whose core runs in a child process."""

import asyncio
import statistics
from functools import partial
from typing import Any

from kvtransfer.exchange import Exchange
from protocol.tokens import order_length
from protocol.worker_pb2 import WorkOrder
from worker.engines.adapter_files import AdapterFiles
from worker.engines.external.engine import ExternalEngine
from worker.engines.interface import EngineInfo
from worker.engines.vllm.block_index import VllmBlockIndex
from worker.engines.vllm.claims import Claims
from worker.engines.vllm.held_kv import HeldBlocks
from worker.engines.vllm.order_run import VllmOrderRun
from worker.engines.vllm.runtime import VllmRuntime
from worker.settings import EngineSpec

# How soon routers hear that the core of an idle worker has died.
_LIVENESS_INTERVAL_S = 0.1


class VllmEngine(ExternalEngine):
    title = "vLLM"
    _index: VllmBlockIndex
    _claims: Claims

    def __init__(self, spec: EngineSpec, exchange: Exchange) -> None:
        super().__init__(spec, exchange)
        self._runtime: VllmRuntime | None = None
        self._index = VllmBlockIndex(spec.block_tokens)
        self._held = HeldBlocks(exchange, self._count_leased)

    async def add_adapter(self, files: AdapterFiles) -> None:
        assert self._runtime is not None
        await self._runtime.add_adapter(files)

    async def _load(self) -> EngineInfo:
        spec, exchange = self._spec, self._exchange
        self._runtime = runtime = await self._thread.call(
            partial(VllmRuntime, spec, exchange.settings, exchange.host)
        )
        self._claims = Claims(exchange, partial(runtime.free_kv, []))
        # The subscription takes a moment, which the warm-up gives it.
        self._watch(self._follow_events(runtime))
        await runtime.warm_up()
        runtime.stats.listener = self._on_stats
        self._watch(self._follow_core(runtime))
        self._watch(self._held.keep_freeing(runtime.free_kv))
        await exchange.open(runtime.layout, None, self._held.claim)
        return EngineInfo(
            layout=runtime.layout,
            # vLLM refuses to start unless one request of this length fits its cache.
            max_context_tokens=spec.max_context_tokens,
            total_blocks=runtime.kv_tokens // spec.block_tokens,
            vocab_size=runtime.vocab_size,
            features=runtime.features,
            adapters=tuple(runtime.adapters),
        )

    def _accept(self, order: WorkOrder) -> None:
        runtime = self._runtime
        assert runtime is not None
        cached_tokens = self._index.leading_tokens(self._index.chain_of(order), order_length(order))
        run = VllmOrderRun(order, cached_tokens, runtime, self._claims, self._report_buffer)

        def on_done() -> None:
            if order.prefill_only:
                self._held.free_unless_offered(order.order_id)

        self._launch(run, on_done)

    def _offer(self, order_id: int, tokens: int, state: bytes) -> bytes:
        return self._held.offer(order_id, tokens, state)

    async def _shut_down(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            runtime.stats.listener = None
            await self._claims.close()
            if runtime.grammars:
                runtime.grammars.close()
            await self._thread.call(runtime.shutdown)

    async def _follow_core(self, runtime: VllmRuntime) -> None:
        while not runtime.is_dead:  # noqa: ASYNC110 (vLLM has only a flag for this)
            await asyncio.sleep(_LIVENESS_INTERVAL_S)
        raise RuntimeError("its core process has exited")

    async def _follow_events(self, runtime: VllmRuntime) -> None:
        async for number, batch in runtime.kv_events():
            self._report_block_changes(self._index.apply(number, batch))

    def _on_stats(self, scheduler: Any, iteration: Any) -> None:
        if iteration is not None:
            self._preemptions += iteration.num_preempted_reqs
        if scheduler is None:
            return
        if (drafts := scheduler.spec_decoding_stats) is not None:
            self._drafted_tokens += drafts.num_draft_tokens
            self._accepted_draft_tokens += drafts.num_accepted_tokens
        copies = scheduler.kv_connector_stats or {}
        if durations_s := copies.get("transfer_duration"):
            self._claims.latest_copy_s = statistics.fmean(durations_s)
            for size_bytes, copy_s in zip(copies["bytes_transferred"], durations_s, strict=True):
                self._exchange.meter.record("nixl", size_bytes, copy_s)
        # While it holds blocks for a reader, an idle vLLM takes an empty step every millisecond.
        if (used := round(scheduler.kv_cache_usage * self._total_blocks)) != self._used_blocks:
            self._used_blocks = used
            self._report_buffer.report()
