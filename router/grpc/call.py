"""One gRPC call, whose messages are still bytes."""

import asyncio
from typing import Any

import grpc
from grpc import StatusCode

from protocol.errors import RequestError
from router.generation.errors import client_gone
from router.http.responses import not_reading

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    503: StatusCode.UNAVAILABLE,
}


class Call:
    def __init__(self, context: Any, path: str, timeout_s: float, draining: asyncio.Event) -> None:
        self.path = path
        # The values of keys that end in `-bin` are bytes, and Baton reads none of them.
        self.metadata: dict[str, str] = {
            key: value for key, value in context.invocation_metadata() if isinstance(value, str)
        }
        # Set once the router is being removed.
        self.draining = draining
        self._context = context
        self._timeout_s = timeout_s
        self._writing = asyncio.Lock()

    async def read(self) -> bytes | None:
        """The next message, or None once the client has sent its last."""
        message = await self._context.read()
        return message if isinstance(message, bytes) else None

    async def read_only_message(self) -> bytes:
        """The request of a unary call."""
        try:
            async with asyncio.timeout(self._timeout_s):
                message = await self.read()
        except TimeoutError:
            late = f"the request did not arrive within {self._timeout_s:g} s"
            raise RequestError(late, status=408, code="slow_client") from None
        if message is None:
            raise RequestError("the call has no request message")
        return message

    async def write(self, message: bytes) -> None:
        """Any task may call it. Raises RequestError if the client has gone or is not reading."""
        try:
            async with asyncio.timeout(self._timeout_s), self._writing:
                await self._context.write(message)
        except TimeoutError:
            raise not_reading(self._timeout_s) from None
        except grpc.aio.BaseError:
            raise client_gone() from None

    def fail(self, error: RequestError) -> None:
        """Sets the status with which the call ends, once its method returns."""
        self._context.set_code(_CODES.get(error.status, StatusCode.INTERNAL))
        self._context.set_details(str(error))
        if error.status in (429, 503):
            # A client with a retry policy waits this long.
            pushback_ms = str(round(1e3 * error.retry_after_s))
            self._context.set_trailing_metadata((("grpc-retry-pushback-ms", pushback_ms),))
