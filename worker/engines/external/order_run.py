"""One order's way through a library: which requests it takes, and what is reported of them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from kvtransfer.errors import TransferError
from kvtransfer.exchange import parse_ticket
from protocol.logs import log
from protocol.tokens import order_tokens
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import Ending, OrderStart, WorkOrder
from worker.engines.external.errors import one_line
from worker.engines.external.report_buffer import ReportBuffer
from worker.engines.external.sampling import token_logprobs

# Takes an order's id, the tokens that its KV covers and the library's state; returns a ticket.
Offer = Callable[[int, int, bytes], bytes]


class OrderError(Exception):
    """Ends one order. Any other exception means that the library has failed."""

    def __init__(self, reason: Ending.Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason

    @classmethod
    def refused(cls, error: Exception) -> "OrderError":
        """The library would not take the request."""
        return cls(Ending.REJECTED, f"the engine refused: {one_line(error)}")

    @classmethod
    def failed(cls, cause: str) -> "OrderError":
        """The library took the request and then failed it. Only the log gets the cause."""
        log.warning("the engine failed a request: %s", cause)
        return cls(Ending.FAILED, "the engine failed the request")


@asynccontextmanager
async def transfer_deadline(timeout_s: float) -> AsyncIterator[None]:
    """Surrounds the wait for the first output of a request that reads another worker's KV."""
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise TransferError(f"the transfer timed out after {timeout_s:g} s") from None


class ExternalRun(ABC):
    def __init__(self, order: WorkOrder, cached_tokens: int, report_buffer: ReportBuffer) -> None:
        """`cached_tokens` is an estimate: a library tells late, and never for a transfer."""
        self.order = order
        self.cached_tokens = cached_tokens
        self.awaits_kv = bool(order.ticket)
        self.computed_prompt_tokens = 0
        self._report_buffer = report_buffer
        self._tokens = order_tokens(order).tolist()
        self.given_tokens = len(self._tokens)
        self._stops = frozenset(order.sampling.stop_token_ids)
        self._guided = order.HasField("grammar")
        self._start = OrderStart(order_id=order.order_id)
        self._submitted_s = time.monotonic()
        self._stopped = False

    @property
    def started(self) -> bool:
        return len(self._tokens) > self.given_tokens

    @property
    def length(self) -> int:
        return len(self._tokens)

    async def run(self, offer: Offer) -> Ending:
        """Reports the order's start and tokens, and returns its ending. Cancel it to stop."""
        ending = Ending(order_id=self.order.order_id)
        try:
            await self._prepare()
            if self.order.prefill_only and self._tokens_left > 1:
                state = await self._prefill()
                if not self._stopped:
                    ending.reason = Ending.HANDED_OFF
                    ending.ticket = offer(self.order.order_id, self.given_tokens, state)
                    return ending
            elif self.order.ticket:
                try:
                    await self._follow_ticket()
                except TransferError as error:
                    log.warning("KV transfer failed, so the prompt is computed again: %s", error)
                    self._start.transfer_failed = True
            self.awaits_kv = False
            while self._tokens_left and not self._stopped:
                await self._compute(self._tokens_left)
            ending.reason = Ending.STOP if self._stopped else Ending.LENGTH
        except OrderError as error:
            ending.reason, ending.detail = error.reason, str(error)
        return ending

    @abstractmethod
    async def _prepare(self) -> None:
        """Raises OrderError if the library cannot honour the order."""

    @abstractmethod
    async def _prefill(self) -> bytes:
        """Draws one token. Returns the state that leads to its KV, or nothing if none is held."""

    @abstractmethod
    async def _decode_from_ticket(self, ticket: Ticket) -> None:
        """Raises TransferError, before any token, if the KV cannot be had."""

    @abstractmethod
    async def _compute(self, max_tokens: int) -> None:
        """Goes on from the tokens so far, with this worker's own KV."""

    async def _follow_ticket(self) -> None:
        ticket = parse_ticket(self.order.ticket)
        if not ticket.engine_state:
            # The other worker drew a token and kept no KV, so no link has failed.
            return
        if not self.order.prompt_tokens <= ticket.tokens < self.length:
            raise TransferError("the ticket's KV does not match the request's tokens")
        await self._decode_from_ticket(ticket)

    def _check_complete(self, length: int, finish_reason: str | None) -> None:
        """For a request that the library has ended, and that should have led to `length` tokens."""
        if not self._stopped and self.length < length:
            raise OrderError(Ending.FAILED, f"the engine ended the request early ({finish_reason})")

    @property
    def _generated(self) -> int:
        return len(self._tokens) - self.order.prompt_tokens

    @property
    def _tokens_left(self) -> int:
        return self.order.sampling.max_tokens - self._generated

    def _report_start(self, cached_tokens: int, queue_s: float) -> None:
        """The arguments count only if no KV was transferred."""
        start = self._start
        if not start.transferred_tokens:
            start.cached_tokens = cached_tokens
            self.computed_prompt_tokens = max(self.order.prompt_tokens - cached_tokens, 0)
            start.queue_ms = min(max(queue_s * 1000, 0), self._elapsed_ms())
        start.prefill_ms = max(self._elapsed_ms() - start.queue_ms - start.transfer_ms, 0)
        self._report_buffer.report().starts.append(start)

    def _note_transfer(self, tokens: int, copy_s: float | None) -> None:
        """The KV of the first `tokens` tokens is here. The libraries count it all as cached."""
        start = self._start
        start.cached_tokens = min(self.cached_tokens, tokens - 1)
        start.transferred_tokens = tokens - start.cached_tokens
        start.transport = "nixl"
        start.transfer_ms = self._elapsed_ms()
        if copy_s:
            start.queue_ms = max(start.transfer_ms - copy_s * 1000, 0)
            start.transfer_ms = copy_s * 1000
        start.copy_ms = start.transfer_ms

    def _report_token(self, token: int, logprobs: Any) -> None:
        scored = token_logprobs(logprobs, token, self.order.sampling) if logprobs else None
        self._report_buffer.report().tokens.append((self.order.order_id, token, scored))
        self._tokens.append(token)
        # The finish reason will not do: on a request's last token, "length" hides a stop token.
        self._stopped = token in self._stops

    def _elapsed_ms(self) -> float:
        return (time.monotonic() - self._submitted_s) * 1000
