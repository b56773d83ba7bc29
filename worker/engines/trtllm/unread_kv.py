"""Frees KV that no request will read, as after a cancellation between prefill and decode.

The library frees a prefill's blocks when they have been read or have timed out, and cannot be told
to. The timeout pins them for long, and on 1.2.1 it can crash or hang the worker. So the holder
keeps a ticket for such KV, and the workers that read from it ask for these tickets and read it.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange
from kvtransfer.settings import TransferSettings
from protocol.tokens import TOKEN_BYTES
from protocol.transfer_pb2 import LendRequest, Ticket
from protocol.worker_pb2 import KvSource, Sampling, WorkOrder
from worker.engines.external.hand_off_state import decode_state, encode_state

ASK_INTERVAL_S = 1.0


class _Description(msgspec.Struct):
    """The library finds blocks by their tokens and salt, and the reader caches them under both."""

    packed_tokens: bytes
    cache_salt: str
    state: bytes


class _Held(NamedTuple):
    description: _Description
    until_s: float


class UnreadKv:
    """The holder's side."""

    def __init__(self, settings: TransferSettings) -> None:
        # After this it is left to time out, because a read of KV that is gone stalls the reader.
        self._readable_s = settings.lease_s + settings.timeout_s / 2
        # By order id, the leased KV that no reader has claimed yet.
        self._leased: dict[int, _Held] = {}
        self._unread: deque[_Held] = deque()

    def note_lease(self, order: WorkOrder, state: bytes) -> None:
        self._leased[order.order_id] = self._held_now(order, state)

    def note_claim(self, order_id: int) -> None:
        self._leased.pop(order_id, None)

    def note_lease_end(self, order_id: int) -> None:
        if held := self._leased.pop(order_id, None):
            self._add(held)

    def note_unleased(self, order: WorkOrder, state: bytes) -> None:
        """The library holds KV for which there will be no ticket."""
        self._add(self._held_now(order, state))

    async def lend(self, _: LendRequest) -> Ticket:
        """Gives each ticket out once. It has no lease, as nobody else will read its KV."""
        self._drop_old()
        if not self._unread:
            return Ticket()
        fields = msgspec.structs.asdict(self._unread.popleft().description)
        return Ticket(engine_state=encode_state(fields))

    def _held_now(self, order: WorkOrder, state: bytes) -> _Held:
        description = _Description(order.packed_tokens, order.cache_salt, state)
        return _Held(description, time.monotonic() + self._readable_s)

    def _add(self, held: _Held) -> None:
        self._drop_old()
        self._unread.append(held)

    def _drop_old(self) -> None:
        while self._unread and self._unread[0].until_s < time.monotonic():
            self._unread.popleft()


class UnreadKvCollector:
    """The reader's side. It asks each worker that it has had a ticket from, until that is gone."""

    def __init__(
        self,
        exchange: Exchange,
        has_room: Callable[[], bool],
        read: Callable[[WorkOrder, bytes], Awaitable[None]],
    ) -> None:
        """`read` takes the shortest order that reads the KV, and the library's state."""
        self._exchange = exchange
        self._has_room = has_room
        self._read = read
        self._holders: dict[str, KvSource] = {}

    def note_holder(self, ticket: Ticket) -> None:
        worker_id = ticket.lease.worker_id
        if worker_id not in self._holders:
            self._holders[worker_id] = KvSource(worker_id=worker_id, address=ticket.address)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(ASK_INTERVAL_S)
            await asyncio.gather(*map(self._collect, list(self._holders.values())))

    async def _collect(self, holder: KvSource) -> None:
        while self._has_room():
            try:
                ticket = await self._exchange.borrow(holder, [], 0)
            except TransferError:
                del self._holders[holder.worker_id]
                return
            if not ticket.engine_state:
                return
            with suppress(TransferError):
                unread = decode_state(
                    ticket.engine_state, partial(msgspec.convert, type=_Description)
                )
                order = WorkOrder(
                    packed_tokens=unread.packed_tokens,
                    prompt_tokens=len(unread.packed_tokens) // TOKEN_BYTES,
                    cache_salt=unread.cache_salt,
                    sampling=Sampling(max_tokens=2),
                )
                await self._read(order, unread.state)
