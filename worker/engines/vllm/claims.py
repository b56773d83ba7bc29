"""The decode worker's side of a hand-off: holds a lease of its own while vLLM reads the KV."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import KvSource

_RENEWALS_PER_LEASE = 4


class KvClaim:
    """Its task outlives an order that is cancelled, so that the lease is always given back."""

    def __init__(
        self, exchange: Exchange, ticket: Ticket, after_aborts: Callable[[], Awaitable[object]]
    ) -> None:
        """`after_aborts` returns once vLLM's core has acted on every abort that was sent."""
        self._exchange = exchange
        self._after_aborts = after_aborts
        self._was_read = False
        self._is_over = asyncio.Event()
        # The lease lasts at least this long, whether or not a renewal gets through.
        self._sure_until_s = time.monotonic() + exchange.settings.lease_s
        source = KvSource(worker_id=ticket.lease.worker_id, address=ticket.address)
        self._asking = asyncio.create_task(exchange.borrow(source, [ticket.lease.order_id], 0))
        self.task = asyncio.create_task(self._hold(ticket))

    async def granted(self) -> None:
        """Raises TransferError."""
        if not (await asyncio.shield(self._asking)).tokens:
            raise TransferError("the lease has ended")

    async def confirm(self) -> bool:
        """Ends the lease after the KV has been read. False if it may have expired meanwhile."""
        self._was_read = True
        was_in_time = time.monotonic() < self._sure_until_s
        self.abandon()
        was_held = await asyncio.shield(self.task)
        return was_in_time if was_held is None else was_held

    def abandon(self) -> None:
        """Call it after the request that reads the KV has been aborted."""
        self._is_over.set()

    async def _hold(self, ticket: Ticket) -> bool | None:
        """Whether the lease held to the end, or None if the holder could not be asked."""
        with suppress(TransferError):
            if not (claimed := await self._asking).tokens:
                return False
            peer = await self._exchange.pair(ticket)
            while not self._is_over.is_set():
                try:
                    async with asyncio.timeout(
                        self._exchange.settings.lease_s / _RENEWALS_PER_LEASE
                    ):
                        await self._is_over.wait()
                except TimeoutError:
                    # The lease outlasts several renewals, and still has to be given back.
                    with suppress(TransferError):
                        await peer.renew(claimed.lease)
            if not self._was_read:
                await self._after_aborts()
            return await peer.release(claimed.lease)
        return None


class Claims:
    def __init__(self, exchange: Exchange, after_aborts: Callable[[], Awaitable[object]]) -> None:
        self.timeout_s = exchange.settings.timeout_s
        # vLLM times its copies, but does not say whose each one was.
        self.latest_copy_s: float | None = None
        self._exchange = exchange
        self._after_aborts = after_aborts
        self._tasks: set[asyncio.Task[bool | None]] = set()

    def open(self, ticket: Ticket) -> KvClaim:
        claim = KvClaim(self._exchange, ticket, self._after_aborts)
        self._tasks.add(claim.task)
        claim.task.add_done_callback(self._tasks.discard)
        return claim

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
