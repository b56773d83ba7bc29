"""Writes a reply to its client, and stops the work if the client goes or stops reading."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from starlette.types import Message

from protocol.errors import RequestError
from router.api.call import Call
from router.api.endpoint import internal_error
from router.api.formats import ReplyFormat
from router.api.responses import json_response
from router.generation import Piece

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Keeps nginx in front of us from gathering the stream.
    (b"x-accel-buffering", b"no"),
)
# With their alternatives, this many log probabilities take some milliseconds to write out.
_MAX_INLINE_SCORES = 128

T = TypeVar("T")


class Delivery:
    """Nothing is sent before the first token, so that a refusal can still be an HTTP status."""

    def __init__(self, call: Call, reply_format: ReplyFormat, timeout_s: float) -> None:
        self._call = call
        self._format = reply_format
        self._reply = reply_format.reply
        self._timeout_s = timeout_s
        sampling = self._reply.generations[0].job.template.sampling
        self._scored = sampling.HasField("top_logprobs")
        self._unwritten_prompt_scores = self._reply.prompt_tokens * sampling.prompt_logprobs
        self._sending_since_s: float | None = None

    async def run(self) -> None:
        reply = self._reply
        watcher = asyncio.create_task(self._abandon_on_disconnect())
        try:
            await reply.start(self._call.arrived_s)
            pieces = await reply.read()
            if reply.streamed:
                await self._stream(pieces)
            else:
                whole = await self._write(lambda p: json_response(self._format.whole(p)), pieces)
                self._call.responding = True
                await whole(self._call.scope, self._call.receive, self._call.send)
        except RequestError as error:
            self._format.rename(error)
            raise
        finally:
            watcher.cancel()
            reply.stop()

    async def _abandon_on_disconnect(self) -> None:
        while (await self._call.receive())["type"] != "http.disconnect":
            pass
        self._reply.abandon(RequestError("the client has gone", status=499))

    async def _stream(self, pieces: list[Piece]) -> None:
        self._call.responding = True
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._check_for_stall()
                await self._send_events(pieces)
        except TimeoutError:
            message = f"the client read nothing for {self._timeout_s:g} s"
            raise RequestError(message, status=408, code="slow_client") from None
        finally:
            self._stall_timer.cancel()

    async def _send_events(self, pieces: list[Piece]) -> None:
        reply, send, events = self._reply, self._call.send, self._events
        await self._send(
            {"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)}
        )
        try:
            while True:
                last = reply.is_read
                data = await self._write(events, pieces) if self._scored else events(pieces)
                if last:
                    break
                if data:
                    # As `_send` does, without a call for each token.
                    self._sending_since_s = time.monotonic()
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    self._sending_since_s = None
                pieces = await reply.read()
            data += self._format.ending()
        except Exception as error:
            reply.stop()
            if not isinstance(error, RequestError):
                error = internal_error(error, self._call)
            self._call.error = error
            data = self._format.failure(error)
        await self._send({"type": "http.response.body", "body": data})

    def _events(self, pieces: list[Piece]) -> bytes:
        return b"".join(map(self._format.events, pieces))

    async def _send(self, message: Message) -> None:
        self._sending_since_s = time.monotonic()
        await self._call.send(message)
        self._sending_since_s = None

    async def _write(self, write: Callable[[list[Piece]], T], pieces: list[Piece]) -> T:
        scores = self._unwritten_prompt_scores + sum(len(piece.scores) for piece in pieces)
        if scores <= _MAX_INLINE_SCORES:
            return write(pieces)
        if all(generation.job.generated for generation in self._reply.generations):
            self._unwritten_prompt_scores = 0
        return await asyncio.to_thread(write, pieces)

    def _check_for_stall(self) -> None:
        """One timer for the stream: one for each send would cost more than the send."""
        loop, since_s = asyncio.get_running_loop(), self._sending_since_s
        left_s = self._timeout_s - (0 if since_s is None else time.monotonic() - since_s)
        if left_s > 0:
            self._stall_timer = loop.call_later(left_s, self._check_for_stall)
        else:
            self._deadline.reschedule(loop.time())
