"""Takes the requests that generate straight from the HTTP server to the API.

Ray Serve's own layers cost more for each request, and for each token, than all of ours. Serve still
opens and closes the port, and answers its health checks and every other route on it.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.http.connection import CONNECTION_KEY
from router.http.uvicorn_compat import intercepting_protocol, make_default

_REQUEST_ID = b"x-request-id"
_DRAIN_POLL_S = 0.1


class FastPath:
    def __init__(self, find_app: Callable[[str], ASGIApp | None]) -> None:
        """`find_app` is given the path of a POST, and gives None to leave it to the server."""
        self._find_app = find_app
        self.open_requests = 0
        # For uvicorn's option `http`.
        self.protocol = intercepting_protocol(self._intercept)

    def install(self) -> None:
        """Call it before Serve starts its HTTP server."""
        make_default(self.protocol)

    async def drain(self) -> None:
        """Serve does not see these requests, and so would not wait for them."""
        while self.open_requests:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_S)

    def _intercept(self, scope: Scope) -> ASGIApp | None:
        app = self._find_app(scope["path"]) if scope["method"] == "POST" else None
        return None if app is None else partial(self._serve, app)

    async def _serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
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
