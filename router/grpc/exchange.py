"""Runs a gRPC request through an `Endpoint`, as if its message were the body of a POST.

Keys, limits, memory budgets, metrics, the log and shutdown are therefore the HTTP routes' own.
A handler's response is its messages, each written by `framed`.
"""

import asyncio
import struct
import uuid
from collections.abc import Awaitable, Callable

import msgspec
from google.protobuf.message import Message as ProtobufMessage
from starlette.types import ASGIApp, Message

from protocol.errors import RequestError
from router.generation.options import Json
from router.grpc.call import Call
from router.http.context import RequestContext
from router.http.reply_format import error_message

_LENGTH = struct.Struct(">I")
_FAILURE_KEY = "baton.grpc_failure"
# The metadata that means something to an endpoint. The rest describes gRPC's own transport.
_HEADERS = ("x-session-id", "authorization", "x-request-id", "traceparent", "tracestate")


def framed(message: ProtobufMessage) -> bytes:
    data = message.SerializeToString()
    return _LENGTH.pack(len(data)) + data


def error_format(error: RequestError) -> Json:
    """The `error_format` of every operation that an exchange runs."""
    return {
        "message": error_message(error),
        "status": error.status,
        "retry_after_s": error.retry_after_s,
    }


def report_failure(context: RequestContext, error: RequestError) -> None:
    """For an error that comes after the response has begun."""
    context.scope[_FAILURE_KEY] = RequestError(**error_format(error))


class GrpcExchange:
    """One request and its responses. A streaming call has many exchanges."""

    def __init__(self, call: Call, read_request: Callable[[], Awaitable[bytes]]) -> None:
        self._call = call
        self._read_request = read_request
        self._was_read = False
        self._status = 200
        self._unsent = bytearray()
        self._is_finished = False

    async def run(self, endpoint: ASGIApp) -> RequestError | None:
        """Writes the responses to the call, and returns the error that ended them, if any."""
        metadata = {"x-request-id": str(uuid.uuid4())} | self._call.metadata
        headers = [(key.encode(), metadata[key].encode()) for key in _HEADERS if key in metadata]
        scope: Json = {
            "type": "http",
            "method": "POST",
            "path": self._call.path,
            "headers": headers,
        }
        try:
            await endpoint(scope, self._receive, self._send)
        except RequestError as error:
            return error
        if self._status != 200:
            return RequestError(**msgspec.json.decode(self._unsent))
        if not self._is_finished:
            return RequestError("the client stopped reading its responses", status=408)
        failure: RequestError | None = scope.get(_FAILURE_KEY)
        return failure

    async def _receive(self) -> Message:
        if self._was_read:
            # The endpoint is waiting for a disconnect, which gRPC tells by cancelling the task.
            await asyncio.Event().wait()
        self._was_read = True
        return {"type": "http.request", "body": await self._read_request()}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            return
        unsent = self._unsent
        unsent += message.get("body", b"")
        # A large response comes in slices, which may end anywhere in a message.
        while self._status == 200 and len(unsent) >= _LENGTH.size:
            if (end := _LENGTH.size + _LENGTH.unpack_from(unsent)[0]) > len(unsent):
                break
            data = bytes(unsent[_LENGTH.size : end])
            del unsent[:end]
            await self._call.write(data)
        self._is_finished = not message.get("more_body")
