"""The engine interface over TensorRT-LLM, or over one rank of its data-parallel attention."""

import asyncio
import time
from functools import partial

from kvtransfer.exchange import Exchange
from protocol.block_keys import blocks_for
from protocol.tokens import order_length, order_tokens
from protocol.worker_pb2 import WorkOrder
from worker.engines.external.engine import ExternalEngine
from worker.engines.external.order_run import OrderError
from worker.engines.interface import EngineInfo
from worker.engines.trtllm.block_index import BlockIndex
from worker.engines.trtllm.hand_off_state import generation_params
from worker.engines.trtllm.order_run import OrderRun
from worker.engines.trtllm.rank import RankAccess
from worker.engines.trtllm.runtime import Polled, Runtime
from worker.engines.trtllm.sampling import RequestPhase
from worker.engines.trtllm.shared_runtime import SharedRuntime
from worker.engines.trtllm.unread_kv import UnreadKv, UnreadKvCollector
from worker.settings import EngineSpec

# Above this share of used blocks, a read of unread KV could wait until that KV has timed out.
_ROOMY_SHARE = 0.9


class TrtllmEngine(ExternalEngine):
    title = "TensorRT-LLM"
    _index: BlockIndex
    _runtime: Runtime
    _access: RankAccess

    def __init__(
        self, spec: EngineSpec, shared: SharedRuntime, rank: int | None, exchange: Exchange
    ) -> None:
        """With `rank` None, the library chooses each request's rank, and the first is followed."""
        super().__init__(spec, exchange)
        self._shared = shared
        self._rank = rank
        self._index = BlockIndex(spec.block_tokens, time.monotonic)
        self._unread = UnreadKv(exchange.settings)
        self._collector = UnreadKvCollector(exchange, self._has_room, self._read_away)
        self._most_free_blocks = 0
        shared.join(rank or 0)

    async def _load(self) -> EngineInfo:
        exchange = self._exchange
        self._runtime = runtime = await self._shared.load(exchange.settings)
        self._access = RankAccess(
            runtime, self._rank, exchange, self._collector.note_holder, self._unread.note_unleased
        )
        self._most_free_blocks = max(runtime.total_blocks, runtime.idle_free_blocks)
        exchange.service.on_reader_release = self._unread.note_claim
        await exchange.open(runtime.layout, None, self._unread.lend)
        self._watch(self._follow())
        self._watch(self._collector.run())
        return EngineInfo(
            layout=runtime.layout,
            max_context_tokens=self._max_context_tokens,
            total_blocks=runtime.total_blocks,
            vocab_size=runtime.vocab_size,
            features=runtime.abilities.features,
            adapters=tuple(runtime.adapters),
        )

    @property
    def _max_context_tokens(self) -> int:
        """The library would keep a request that can never fit waiting for ever."""
        spec = self._spec
        return min(spec.max_context_tokens, self._runtime.total_blocks * spec.block_tokens)

    def _accept(self, order: WorkOrder) -> None:
        prompt = self._index.expect(order)
        input_tokens = order_length(order) - bool(order.ticket)
        cached_tokens = self._index.leading_tokens(prompt.chain, input_tokens)
        run = OrderRun(order, cached_tokens, self._access, self._report_buffer)
        self._launch(run, partial(self._index.retire, prompt))

    async def _shut_down(self) -> None:
        await self._shared.leave(self._rank or 0)

    def _forget(self, order_id: int) -> asyncio.Task[None]:
        task = super()._forget(order_id)
        if not self._runs:
            # An idle library takes no steps, so its last statistics would stand for ever.
            self._used_blocks = 0
        return task

    # ---- KV that is held for another worker ----

    def _offer(self, order_id: int, tokens: int, state: bytes) -> bytes:
        held_tokens = tokens if state else 0
        self._count_leased(held_tokens)
        if state:
            self._unread.note_lease(self._runs[order_id][0].order, state)
        on_end = partial(self._end_lease, order_id, held_tokens)
        return self._exchange.offer(order_id, tokens, on_end, engine_state=state)

    def _end_lease(self, order_id: int, tokens: int) -> None:
        self._count_leased(-tokens)
        self._shared.note_copy()
        self._unread.note_lease_end(order_id)

    # ---- KV that another worker holds in vain ----

    def _has_room(self) -> bool:
        has_slot = len(self._runs) < self._spec.batching.max_sequences
        return has_slot and self._used_blocks < _ROOMY_SHARE * self._total_blocks

    async def _read_away(self, order: WorkOrder, state: bytes) -> None:
        """Raises TransferError."""
        runtime, tokens = self._runtime, order_tokens(order).tolist()
        max_tokens = order.sampling.max_tokens
        fits = len(tokens) + max_tokens <= self._max_context_tokens
        if not fits or not runtime.abilities.can_transfer(order, len(tokens)):
            return
        params = generation_params(runtime.library, state)
        prompt = self._index.expect(order)
        try:
            request = self._access.submit(
                order, RequestPhase(tokens, max_tokens, 0, hand_off=params)
            )
            await self._access.receive(request)
            request.abort()
        except OrderError:
            pass  # The KV is left to time out.
        finally:
            self._index.retire(prompt)

    # ---- Events and statistics ----

    async def _follow(self) -> None:
        async for polled in self._shared.follow(self._rank or 0):
            self._report_block_changes(self._index.apply(polled.events))
            self._drafted_tokens += polled.drafted_tokens
            self._accepted_draft_tokens += polled.accepted_draft_tokens
            if (used_blocks := self._count_used_blocks(polled)) != self._used_blocks:
                self._used_blocks = used_blocks
                self._report_buffer.report()

    def _count_used_blocks(self, polled: Polled) -> int:
        if self._rank is not None:
            # On most releases the statistics of every rank repeat those of the first.
            lengths = (run.length for run, _ in self._runs.values() if run.started)
            return sum(blocks_for(length, self._spec.block_tokens) for length in lengths)
        if not polled.kv_stats:
            return self._used_blocks
        # With several attention windows, the free blocks are those of all the pools together.
        free_blocks = int(polled.kv_stats["freeNumBlocks"])
        self._most_free_blocks = max(self._most_free_blocks, free_blocks)
        used_share = 1 - free_blocks / self._most_free_blocks
        return round(used_share * self._total_blocks) if self._runs else 0
