"""Writes replies to the client, and stops the work if the client goes."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.errors import RequestError
from router.api.bodies import Body
from router.api.formats import Json, ReplyFormat, error_body
from router.generation import Generation

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Keeps nginx in front of us from gathering the stream.
    (b"x-accel-buffering", b"no"),
]
_DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


def error_response(error: RequestError) -> Response:
    wait_s = max(1, math.ceil(error.retry_after_s))
    retry = {"retry-after": str(wait_s)} if error.status in (429, 503) else None
    return json_response(error_body(error), error.status, retry)


class GenerationResponse(Response):
    """Nothing is sent before the first token, so that a refusal can still be an HTTP status."""

    def __init__(self, generation: Generation, reply_format: ReplyFormat, body: Body) -> None:
        self._generation = generation
        self._format = reply_format
        self._stream = body.stream
        self._stream_usage = body.stream_options and body.stream_options.include_usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abandon_on_disconnect(receive))
        try:
            self._generation.start()
            if self._stream:
                await self._send_stream(send)
            else:
                await json_response(await self._gather())(scope, receive, send)
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.abandon()

    async def _abandon_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.abandon()

    async def _gather(self) -> Json:
        whole = await self._generation.read()
        while whole.finish_reason is None:
            piece = await self._generation.read()
            whole.text += piece.text
            whole.logprobs += piece.logprobs
            whole.finish_reason = piece.finish_reason
        return self._format.whole(whole)

    async def _send_stream(self, send: Send) -> None:
        piece = await self._generation.read()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        first = True
        try:
            while piece.finish_reason is None:
                if first or piece.text or piece.logprobs:
                    event = _event(self._format.chunk(piece, first=first))
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                    first = False
                piece = await self._generation.read()
            tail = _event(self._format.chunk(piece, first=first))
            if self._stream_usage:
                tail += _event(self._format.usage_chunk())
            tail += _DONE
        except RequestError as error:
            # No [DONE] follows: a broken stream must not pass for a finished one.
            tail = _event(error_body(error))
        await send({"type": "http.response.body", "body": tail})


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)
