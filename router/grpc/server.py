"""A router's gRPC server. Clients reach it through HAProxy, on `router.grpc_port`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import grpc

from router.grpc.call import Call

# gRPC's usual limit, which about a million tokens of text fit. gRPC holds a whole message before
# Baton can count it against a budget, so this is lower than the limit of an HTTP body.
MAX_MESSAGE_BYTES = 4 << 20
# As long as Serve waits for a router that is being removed.
_DRAIN_S = 24 * 3600
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    # A client can then send only 64 KiB of a message that is not being read, and not megabytes.
    ("grpc.http2.bdp_probe", 0),
]

Method = Callable[[Call], Awaitable[None]]


class GrpcServer:
    def __init__(self, service: str, methods: Mapping[str, Method], timeout_s: float) -> None:
        """`timeout_s` is how long a client may take to send a request or to read a response."""
        self._service = service
        self._timeout_s = timeout_s
        self._draining = asyncio.Event()
        # All are streams to gRPC, which would otherwise read a message before its key is checked.
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(partial(self._serve, name, method))
            for name, method in methods.items()
        }
        generic = grpc.method_handlers_generic_handler(service, handlers)
        self._server = grpc.aio.server(handlers=[generic], options=_OPTIONS)

    async def open(self, host: str) -> str:
        """Listens on a free port, and returns its address."""
        host = f"[{host}]" if ":" in host else host
        port = self._server.add_insecure_port(f"{host}:0")
        await self._server.start()
        return f"{host}:{port}"

    async def drain(self) -> None:
        """Takes no more calls, and returns once the open requests have finished."""
        self._draining.set()
        await self._server.stop(_DRAIN_S)

    async def close(self) -> None:
        await self._server.stop(None)

    async def _serve(self, name: str, method: Method, _messages: Any, context: Any) -> None:
        await method(Call(context, f"/{self._service}/{name}", self._timeout_s, self._draining))
