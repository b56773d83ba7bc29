"""A worker that is about to stop hands its most valuable cached prefixes to its peers.

It offers them one at a time, those that it would have evicted last first. A peer fetches a prefix
as it would for a request, and evicts for it only blocks that had less time left.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange
from kvtransfer.peer import ANSWER_S, Peer
from protocol.logs import log
from protocol.transfer_pb2 import AdoptReply, AdoptRequest
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.eviction.lifetimes import BlockKind

# The worker's GPU is wanted for something else. No prefix is offered after the first limit, and a
# copy that is under way is abandoned at the second.
OFFER_S = 5
GIVE_UP_S = 15


class Handover:
    def __init__(self, pool: BlockPool, exchange: Exchange, on_change: Callable[[], None]) -> None:
        self._pool = pool
        self._exchange = exchange
        self._on_change = on_change
        self._clock = asyncio.get_running_loop().time

    # ---- On the worker that stops ----

    async def give(self, addresses: Sequence[str]) -> int:
        """Returns the number of blocks that the workers at these addresses copied."""
        if not self._pool.evictable:
            return 0
        peers = [self._exchange.reach(address) for address in addresses]
        copied: Counter[Peer] = Counter()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(GIVE_UP_S):
                    await self._offer_all(peers, copied)
        finally:
            await asyncio.gather(*(peer.close() for peer in peers))
        return copied.total()

    async def _offer_all(self, peers: list[Peer], copied: Counter[Peer]) -> None:
        probes = [self._ask(peer, AdoptRequest(lifetime=math.inf), ANSWER_S) for peer in peers]
        replies = await asyncio.gather(*probes)
        willing = [peer for peer, reply in zip(peers, replies, strict=True) if reply.has_room]
        deadline_s = self._clock() + OFFER_S
        holder_of: dict[int, Peer] = {}
        for request in self._offers():
            while willing and self._clock() < deadline_s:
                # A prefix follows the larger part of it, which would otherwise be copied again.
                peer = holder_of.get(request.keys[len(request.keys) // 2])
                if peer is None or peer not in willing:
                    peer = min(willing, key=copied.__getitem__)
                reply = await self._ask(peer, request, GIVE_UP_S)
                copied[peer] += reply.copied_blocks
                if not reply.has_room:
                    willing.remove(peer)
                if reply.has_room or reply.copied_blocks:
                    holder_of.update(dict.fromkeys(request.keys, peer))
                    break
            else:
                return

    def _offers(self) -> Iterator[AdoptRequest]:
        queue = self._pool.evictable
        # Lending ranks a prefix anew, so the ranks are read before any is lent.
        ranked = [
            (next(reversed(run.keys)), run.kind, run.expiry - queue.clock)
            for run in reversed(queue.runs)
            # A peer has a lent prefix already.
            if run.is_retained or run.kind != BlockKind.LENT
        ]
        for last_key, kind, lifetime in ranked:
            if keys := queue.prefix_of(last_key):
                request = AdoptRequest(keys=keys, kind=kind, lifetime=lifetime)
                if retained := self._pool.retained.terms_of(last_key):
                    request.tenant = retained[0]
                    request.retention.CopyFrom(retained[1])
                yield request

    async def _ask(self, peer: Peer, request: AdoptRequest, timeout_s: float) -> AdoptReply:
        request.source.CopyFrom(self._exchange.kv_source)
        request.layout.CopyFrom(self._exchange.service.layout)
        try:
            return await peer.adopt(request, timeout_s)
        except TransferError as error:
            log.debug("a peer takes no cached prefixes: %s", error)
            return AdoptReply()

    # ---- On its peers ----

    async def adopt(self, request: AdoptRequest) -> AdoptReply:
        pool, keys = self._pool, list(request.keys)
        lifetime = math.inf if request.HasField("retention") else request.lifetime
        pool.retain(held := pool.match(keys))
        try:
            wanted_blocks = self._room_for(len(keys) - len(held), lifetime)
            copied_blocks = 0
            if wanted_blocks:
                copied_blocks = await self._copy(request, keys[: len(held) + wanted_blocks], held)
            self._rank(request, keys[: len(held)])
        except TransferError as error:
            log.info("a prefix of worker %s was not copied: %s", request.source.worker_id, error)
            return AdoptReply()
        finally:
            pool.release(held)
            self._on_change()
        has_room = len(held) == len(keys) and self._room_for(1, lifetime) > 0
        return AdoptReply(copied_blocks=copied_blocks, has_room=has_room)

    async def _copy(self, request: AdoptRequest, keys: list[int], held: list[int]) -> int:
        """Adds the blocks that it allocates to `held`, for the caller to release."""
        pool, skip_blocks = self._pool, len(held)
        ticket = await self._exchange.borrow(request.source, keys, skip_blocks)
        if not ticket.blocks:
            return 0
        # Requests may have taken the room meanwhile.
        if len(ticket.blocks) - skip_blocks > pool.free_blocks:
            await self._exchange.give_back(ticket)
            return 0
        held += (into := pool.allocate(len(ticket.blocks) - skip_blocks))
        # The copy has a reference of its own, as it can outlast this call.
        pool.retain(into)
        self._on_change()
        await self._exchange.pull(ticket, skip_blocks, into, partial(self._release, into))
        pool.commit(into, keys[skip_blocks : len(held)])
        return len(into)

    def _room_for(self, blocks: int, lifetime: float) -> int:
        """How many of that many blocks fit in place of those that have less time left."""
        pool, queue = self._pool, self._pool.evictable
        expiry = queue.clock + lifetime
        # Running requests need blocks to grow into while the copy lasts.
        blocks = min(blocks, pool.free_blocks // 2)
        room_blocks = pool.free_blocks - len(queue)
        # This runs between steps, twice for each offer, so it must not walk the whole cache.
        for run in queue.runs:
            if room_blocks >= blocks or run.is_retained or run.expiry >= expiry:
                break
            room_blocks += len(run.keys)
        return min(blocks, room_blocks)

    def _rank(self, request: AdoptRequest, keys: list[int]) -> None:
        # A later release may have more kinds.
        kind = BlockKind(request.kind) if request.kind < len(BlockKind) else BlockKind.NEW
        keys = keys[: len(self._pool.match(keys))]
        self._pool.evictable.rank_adopted(keys, kind, request.lifetime)
        if request.HasField("retention"):
            # Its time starts again, so it would displace retentions that were asked for later.
            self._pool.expire_retentions(now_s := self._clock())
            kept = self._pool.retained.within_quota(request.tenant, keys, request.retention.share)
            self._pool.keep(request.tenant, kept, request.retention, now_s)

    def _release(self, blocks: list[int]) -> None:
        self._pool.release(blocks)
        self._on_change()
