"""Whole HTTP responses."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from starlette.responses import Response

from protocol.errors import RequestError
from router.generation.options import Json
from router.http.connection import ARRIVED_KEY, CONNECTION_KEY
from router.http.context import RequestContext
from router.http.reply_format import error_body

ErrorFormat = Callable[[RequestError], Json]
_encode = msgspec.json.Encoder().encode
_SLICE_BYTES = 256 << 10
# How long a refused request may go on sending its body before its connection is closed.
LINGER_S = 30


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


async def send_response(context: RequestContext, response: Response) -> None:
    """If the request's body is still arriving, the rest of it is then read and thrown away.

    Many clients read no answer until they have sent everything. The server would discard the body
    too, but with no deadline, and so eagerly that a flood of refused uploads stalls every stream.
    """
    response.raw_headers += context.routing_headers
    connection = context.scope.get(CONNECTION_KEY)
    if connection is None or context.scope.get(ARRIVED_KEY) or response.status_code == 408:
        await response(context.scope, context.receive, context.send)
        return
    await _send_head(context, response)
    await context.send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_S):
            while (await context.receive()).get("more_body"):
                pass
    await context.send({"type": "http.response.body"})
    if not context.scope.get(ARRIVED_KEY):
        connection.close()


async def send_whole(context: RequestContext, response: Response, timeout_s: float) -> None:
    """A large body goes as fast as the client reads, so that it is held only while it is counted.

    The server would take it all at once, and keep it for as long as the connection stays open.
    """
    context.responding = True
    response.raw_headers += context.routing_headers
    body = response.body
    if len(body) <= _SLICE_BYTES:
        await response(context.scope, context.receive, context.send)
        return
    await _send_head(context, response)
    for start in range(0, len(body), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        part = {"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)}
        try:
            async with asyncio.timeout(timeout_s):
                await context.send(part)
        except TimeoutError:
            raise not_reading(timeout_s) from None


async def _send_head(context: RequestContext, response: Response) -> None:
    status, headers = response.status_code, response.raw_headers
    await context.send({"type": "http.response.start", "status": status, "headers": headers})


def not_reading(timeout_s: float) -> RequestError:
    message = f"the client read nothing for {timeout_s:g} s"
    return RequestError(message, status=408, code="slow_client")


def error_response(error: RequestError, error_format: ErrorFormat = error_body) -> Response:
    headers = {}
    if error.status in (429, 503):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s)))
    elif error.status == 401:
        headers["www-authenticate"] = "Bearer"
    elif error.status == 415:
        headers["accept-encoding"] = "gzip"
    elif error.status == 408:
        # Or the rest of a late body could trickle in for ever.
        headers["connection"] = "close"
    return json_response(error_format(error), error.status, headers)
