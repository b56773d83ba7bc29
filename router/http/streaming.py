"""Writes a reply to its client, and stops the work if the client goes or stops reading."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Message

from protocol.errors import RequestError
from protocol.logs import log_internal_error
from router.generation.delta import Delta
from router.generation.errors import client_gone
from router.http.connection import CONNECTION_KEY, ClientConnection
from router.http.context import RequestContext
from router.http.endpoint import forget_frames, internal_error
from router.http.reply_format import ReplyFormat
from router.http.responses import json_response, not_reading, send_whole

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Keeps nginx in front of us from gathering the stream.
    (b"x-accel-buffering", b"no"),
)
# With their alternatives, this many log probabilities take some milliseconds to write out.
_MAX_INLINE_SCORES = 128

T = TypeVar("T")


class Outbox:
    """Writes to the streams that a frame has brought tokens for, as soon as it has been read."""

    def __init__(self) -> None:
        self._due: list[tuple[ClientConnection, Callable[[], bytes]]] = []

    def add(self, stream: tuple[ClientConnection, Callable[[], bytes]]) -> None:
        """Its connection, and the function that returns its new events."""
        if not self._due:
            asyncio.get_running_loop().call_soon(self._write_all)
        self._due.append(stream)

    def _write_all(self) -> None:
        due, self._due = self._due, []
        # All the news first: each system call leaves the processor's caches cold.
        for connection, data in [(connection, take_news()) for connection, take_news in due]:
            if data:
                try:
                    connection.write_chunk(data)
                except Exception as error:
                    # Its client cannot be told in any other way, and the others await their news.
                    log_internal_error(error)
                    connection.abort()


class ReplyWriter:
    """Nothing is sent before the first token, so that a refusal can still be an HTTP status.

    The request's task writes a stream's beginning and end, and whatever has to wait for the client.
    The rest goes from the outbox to the socket, as waking a task costs more than a token does.
    """

    def __init__(
        self, context: RequestContext, reply_format: ReplyFormat, outbox: Outbox, timeout_s: float
    ) -> None:
        self._context = context
        self._format = reply_format
        self._generation = reply_format.generation
        self._outbox = outbox
        self._timeout_s = timeout_s
        self._connection: ClientConnection | None = context.scope.get(CONNECTION_KEY)
        sampling = self._generation.choices[0].order.sampling
        self._scored = sampling.HasField("top_logprobs")
        self._unwritten_prompt_scores = self._generation.prompt_tokens * sampling.prompt_logprobs

    async def run(self) -> None:
        generation = self._generation
        stop_watching = self._watch_for_disconnect()
        try:
            deltas = await anext(generation)
            if generation.streamed:
                await self._stream(deltas)
            else:
                whole = await self._write(self._whole, deltas)
                whole.raw_headers += self._format.all_headers()
                await send_whole(self._context, whole, self._timeout_s)
        except RequestError as error:
            self._format.rename(error)
            raise
        except TimeoutError:
            raise not_reading(self._timeout_s) from None
        finally:
            stop_watching()

    def _whole(self, deltas: list[Delta]) -> Response:
        content = self._format.whole(deltas)
        return content if isinstance(content, Response) else json_response(content)

    def _watch_for_disconnect(self) -> Callable[[], object]:
        if (connection := self._connection) is None:
            return asyncio.create_task(self._abandon_on_disconnect()).cancel
        if connection.is_lost:
            self._abandon()
        connection.on_lost = self._abandon
        return partial(setattr, connection, "on_lost", None)

    async def _abandon_on_disconnect(self) -> None:
        await self._context.wait_for_disconnect()
        self._abandon()

    def _abandon(self) -> None:
        self._generation.abandon(client_gone())

    async def _stream(self, deltas: list[Delta]) -> None:
        generation, events = self._generation, self._events
        self._context.responding = True
        headers = [*_STREAM_HEADERS, *self._format.all_headers(), *self._context.routing_headers]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while True:
                last = generation.is_read
                data = await self._write(events, deltas) if self._scored else events(deltas)
                if last:
                    break
                await self._send({"type": "http.response.body", "body": data, "more_body": True})
                if self._connection is not None and not self._unwritten_prompt_scores:
                    generation.on_delta = partial(
                        self._outbox.add, (self._connection, self._take_news)
                    )
                deltas = await anext(generation)
            data += self._format.ending()
        except TimeoutError:
            raise
        except Exception as error:
            generation.stop()
            if not isinstance(error, RequestError):
                error = internal_error(error, self._context)
            self._context.error = forget_frames(error)
            data = self._format.failure(error)
        await self._send({"type": "http.response.body", "body": data})

    def _take_news(self) -> bytes:
        generation, connection = self._generation, self._connection
        needs_thread = self._scored and generation.unread_tokens > _MAX_INLINE_SCORES
        if connection is None or not connection.is_writable or needs_thread:
            generation.wake()
        elif deltas := generation.take_past_reader():
            try:
                return self._events(deltas)
            except Exception as error:
                generation.abandon(internal_error(error, self._context))
        return b""

    def _events(self, deltas: list[Delta]) -> bytes:
        if len(deltas) == 1:
            return self._format.events(deltas[0])
        return b"".join(map(self._format.events, deltas))

    async def _send(self, message: Message) -> None:
        if self._connection is not None and self._connection.is_writable:
            # It will not wait, and a timer would cost more than the send.
            await self._context.send(message)
            return
        async with asyncio.timeout(self._timeout_s):
            await self._context.send(message)

    async def _write(self, write: Callable[[list[Delta]], T], deltas: list[Delta]) -> T:
        scores = self._unwritten_prompt_scores + sum(len(delta.scores) for delta in deltas)
        choices = self._generation.choices
        if self._unwritten_prompt_scores and all(choice.state.generated for choice in choices):
            self._unwritten_prompt_scores = 0
        if scores <= _MAX_INLINE_SCORES:
            return write(deltas)
        return await asyncio.to_thread(write, deltas)
