"""Serves the `Lend` RPC, by which another worker fetches a prefix from this worker's cache."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from protocol.transfer_pb2 import LendRequest, Ticket
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.scheduler import Offer

# Well below the caller's timeout. The caller asks again if it still wants the blocks.
_WAIT_S = 1.0


class Lending:
    def __init__(
        self, pool: BlockPool, block_tokens: int, offer: Offer, on_change: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._block_tokens = block_tokens
        self._offer = offer
        self._on_change = on_change
        self._awaited_keys: dict[asyncio.Event, int] = {}

    async def lend(self, request: LendRequest) -> Ticket:
        keys, skip_blocks = list(request.keys), request.skip_blocks
        blocks = self._pool.match(keys)
        if request.wait and len(blocks) <= skip_blocks < len(keys):
            await self._wait_for(keys[skip_blocks])
            blocks = self._pool.match(keys)
        if len(blocks) <= skip_blocks:
            return Ticket()
        # Also hold the blocks that the caller skips, or they would be evicted before later ones.
        is_idle = self._pool.count_unused(blocks[-1:]) > 0
        self._pool.retain(blocks, is_hit=True)
        # A decode worker that follows a prefill takes nothing away from here.
        if is_idle and not request.wait:
            self._pool.evictable.rank_lent(keys[: len(blocks)])
        ticket = self._offer(request.lease.order_id, len(blocks) * self._block_tokens, blocks)
        self._on_change()
        return Ticket.FromString(ticket)

    def note(self, block_changes: Mapping[int, bool]) -> None:
        for stored, key in self._awaited_keys.items():
            if block_changes.get(key):
                stored.set()

    async def _wait_for(self, key: int) -> None:
        stored = asyncio.Event()
        self._awaited_keys[stored] = key
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_S):
                    await stored.wait()
        finally:
            del self._awaited_keys[stored]
