"""The prefill worker's side of a hand-off: keeps vLLM's blocks for as long as they are leased.

A reader first exchanges the ticket's lease for one that only it knows. After that, a router that
cancels the request cannot have the blocks freed in the middle of the copy, which would put wrong
KV in the reader's prefix cache.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from kvtransfer.exchange import Exchange
from protocol.transfer_pb2 import LendRequest, Ticket
from worker.engines.vllm.hand_off_state import prefill_request_id

_RETRY_S = 0.01


@dataclass
class _Hold:
    tokens: int
    is_claimed: bool = False


class HeldBlocks:
    def __init__(self, exchange: Exchange, on_change: Callable[[int], None]) -> None:
        """`on_change` is told how many tokens have become leased, or less than 0 for released."""
        self._exchange = exchange
        self._on_change = on_change
        self._holds: dict[int, _Hold] = {}
        self._to_free: list[str] = []
        self._has_work = asyncio.Event()

    def offer(self, order_id: int, tokens: int, state: bytes) -> bytes:
        on_end = partial(self._end_ticket, order_id)
        ticket = self._exchange.offer(order_id, tokens, on_end, engine_state=state)
        self._holds[order_id] = _Hold(tokens if state else 0)
        self._on_change(self._holds[order_id].tokens)
        return ticket

    async def claim(self, request: LendRequest) -> Ticket:
        """The request's one key is the order's id. KV is read once: vLLM frees it after a read."""
        order_id = request.keys[0] if request.keys else 0
        hold = self._holds.get(order_id)
        if hold is None or hold.is_claimed:
            return Ticket()
        hold.is_claimed = True
        self._exchange.leases.grant(request.lease.order_id, (), partial(self._end, order_id))
        self._exchange.leases.release(order_id)
        return Ticket(lease=request.lease, tokens=hold.tokens)

    def free_unless_offered(self, order_id: int) -> None:
        """vLLM may hold the blocks of a prefill that drew a stop token, or was cancelled late."""
        if order_id not in self._holds:
            self._to_free.append(prefill_request_id(order_id))
            self._has_work.set()

    async def keep_freeing(self, free: Callable[[list[str]], Awaitable[list[str]]]) -> None:
        """`free` takes requests' ids, and returns those that cannot be freed yet."""
        while await self._has_work.wait():
            self._has_work.clear()
            request_ids, self._to_free = self._to_free, []
            if later := await free(request_ids):
                await asyncio.sleep(_RETRY_S)
                self._to_free += later
                self._has_work.set()

    def _end_ticket(self, order_id: int) -> None:
        if not self._holds[order_id].is_claimed:
            self._end(order_id)

    def _end(self, order_id: int) -> None:
        self._on_change(-self._holds.pop(order_id).tokens)
        self.free_unless_offered(order_id)
