"""A client's connection, for the writes that are too many to take through ASGI."""

import asyncio
from collections.abc import Callable
from typing import Any

# Where a request's scope has its connection, if its server offers one.
CONNECTION_KEY = "baton.connection"
# True there once the whole body has come, so that reading it needs no deadline.
ARRIVED_KEY = "baton.arrived"


class ClientConnection:
    """Stands between the HTTP server and its transport, and is the transport to the server."""

    def __init__(self, transport: asyncio.Transport) -> None:
        # False while the client is behind, and once it has gone.
        self.is_writable = True
        self.is_lost = False
        # For the request that is being answered.
        self.on_lost: Callable[[], None] | None = None
        self._transport = transport
        self._holds_next = False
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def hold_next(self) -> None:
        """Has a response's head leave with the start of its body, in one system call."""
        self._holds_next = True

    def write(self, data: bytes) -> None:
        if self._holds_next:
            self._holds_next, self._held = False, self._held + data
        else:
            data, self._held = self._held + data, b""
            # uvloop 0.21 raises an error from when it finds a connection reset until it says so.
            if not self.is_closing():
                self._transport.write(data)

    def write_chunk(self, data: bytes) -> None:
        """More of a chunked body, which has been begun through ASGI. It must not be empty."""
        if not self.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def lose(self) -> None:
        self.is_writable, self.is_lost = False, True
        if self.on_lost is not None:
            self.on_lost()
