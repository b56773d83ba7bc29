"""One reply as an HTTP handler sees it: text that arrives in pieces."""

import asyncio
from dataclasses import dataclass, field

from protocol.errors import RequestError
from protocol.worker_pb2 import TokenLogprobs, WorkOrder
from router.dispatcher import Dispatcher
from router.job import FinishReason, Job
from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings


@dataclass(slots=True)
class Piece:
    text: str = ""
    logprobs: list[tuple[int, TokenLogprobs]] = field(default_factory=list)
    # Set on the last piece.
    finish_reason: FinishReason | None = None


class Generation:
    """Text is made as tokens arrive, so a stop string stops the work however slow the client is.

    What the client has not yet read gathers in one piece, which `max_tokens` bounds.
    """

    def __init__(
        self, dispatcher: Dispatcher, order: WorkOrder, detokenizer: Detokenizer, stops: StopStrings
    ) -> None:
        self.job = Job(order, self)
        self._dispatcher = dispatcher
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_tokens = tuple(order.sampling.stop_token_ids)
        self._min_tokens = order.sampling.min_tokens
        self._unread: Piece | None = None
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def start(self) -> None:
        self._dispatcher.submit(self.job)

    def abandon(self) -> None:
        """The client has gone, or has all of its reply."""
        self._dispatcher.cancel(self.job)
        self.on_error(RequestError("the client has gone", status=499))

    async def read(self) -> Piece:
        """Wait for a token or the end. Raises RequestError once all text before it is read."""
        while self._unread is None:
            if self._error is not None:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        piece, self._unread = self._unread, None
        return piece

    def on_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        piece = self._piece()
        if token in self._stop_tokens:
            return
        if logprobs is not None:
            piece.logprobs.append((token, logprobs))
        text = self._detokenizer.push(token)
        if len(self.job.generated) > self._min_tokens:
            text = self._stops.push(text)
        piece.text += text
        if self._stops.matched:
            piece.finish_reason = "stop"
            self._dispatcher.cancel(self.job)

    def on_finish(self, reason: FinishReason) -> None:
        piece = self._piece()
        piece.text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        piece.finish_reason = "stop" if self._stops.matched else reason

    def on_error(self, error: RequestError) -> None:
        self._error = error
        self._changed.set()

    def _piece(self) -> Piece:
        if self._unread is None:
            self._unread = Piece()
            self._changed.set()
        return self._unread
