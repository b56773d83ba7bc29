"""Takes the requests that generate straight from the HTTP server to the API.

Ray Serve's own layers cost more for each request, and for each token, than all of ours. Serve still
opens and closes the port, and answers its health checks and every other route on it.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from router.http.connection import ARRIVED_KEY, CONNECTION_KEY, ClientConnection

_REQUEST_ID = b"x-request-id"
_DRAIN_POLL_S = 0.1


class FastPath:
    def __init__(self, find_app: Callable[[str], ASGIApp | None]) -> None:
        """`find_app` is given the path of a POST, and gives None to leave it to the server."""
        self.find_app = find_app
        self.open_requests = 0
        # For uvicorn's option `http`.
        self.protocol: type[asyncio.Protocol] = type(
            "Protocol", (_HttpProtocol,), {"fast_path": self}
        )

    def install(self) -> None:
        """For the servers that this process starts from now on: Serve passes on no such option."""
        protocols: dict[Any, Any] = HTTP_PROTOCOLS
        protocols["auto"] = self.protocol

    async def drain(self) -> None:
        """Serve does not see these requests, and so would not wait for them."""
        while self.open_requests:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_S)

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        connection, request_id = scope[CONNECTION_KEY], _request_id_header(scope["headers"])

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], request_id]
                # Otherwise the server waits before it writes, and the next write may be another's.
                if connection.is_writable:
                    connection.hold_next()
            return send(message)

        self.open_requests += 1
        try:
            await app(scope, receive, send_with_id)
        finally:
            self.open_requests -= 1


class _HttpProtocol(HttpToolsProtocol):
    fast_path: FastPath

    def connection_made(self, transport: Any) -> None:
        self._connection = ClientConnection(transport)
        self._servers_app: Any = self.config.loaded_app
        self.app = self._route
        super().connection_made(self._connection)  # type: ignore[arg-type]

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.lose()
        # It refers to us, and the cycle would keep the last request's body.
        self.app = self._servers_app

    def on_message_complete(self) -> None:
        scope: Any = self.scope
        scope[ARRIVED_KEY] = True
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._connection.is_writable = False
        super().pause_writing()

    def resume_writing(self) -> None:
        self._connection.is_writable = not self._connection.is_lost
        super().resume_writing()

    def _route(self, scope: Any, receive: Any, send: Any) -> Any:
        app = self.fast_path.find_app(scope["path"]) if scope["method"] == "POST" else None
        if app is None:
            return self._servers_app(scope, receive, send)
        scope[CONNECTION_KEY] = self._connection
        return self.fast_path.serve(app, scope, receive, send)


def _request_id_header(headers: list[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """The caller's, or else one that is added to its headers, as Serve does for other routes."""
    for header in headers:
        if header[0] == _REQUEST_ID:
            return header
    # A random UUID, which its module takes several times as long to write.
    digits = b"%030x" % random.getrandbits(120)
    fields = digits[:8], digits[8:12], digits[12:15], digits[15:18], digits[18:]
    headers.append(header := (_REQUEST_ID, b"%b-%b-4%b-8%b-%b" % fields))
    return header
