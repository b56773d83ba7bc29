"""Every private name of uvicorn that Baton relies on. A release that lacks one stops the start."""

import asyncio
import pkgutil
import socket
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.routing import Router
from starlette.types import ASGIApp, Scope

from protocol.errors import SetupError
from router.http.connection import ARRIVED_KEY, CONNECTION_KEY, ClientConnection


def _unsupported(name: str) -> SetupError:
    return SetupError(
        f"Baton cannot serve HTTP with uvicorn {version('uvicorn')}, because {name} is missing. "
        "Install a release of uvicorn that Baton's requirements allow"
    )


def _require(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _unsupported(name.replace(":", ".")) from None


def _require_attributes(instance: object, *names: str) -> None:
    for name in names:
        if not hasattr(instance, name):
            raise _unsupported(f"{type(instance).__name__}.{name}")


if TYPE_CHECKING:
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
else:
    HttpToolsProtocol = _require("uvicorn.protocols.http.httptools_impl:HttpToolsProtocol")

# Given a request's scope, it returns what is to answer it, or None to leave it to the server.
Interceptor = Callable[[Scope], ASGIApp | None]


def intercepting_protocol(intercept: Interceptor) -> type[asyncio.Protocol]:
    """For uvicorn's option `http`. An intercepted request has its connection in its scope."""
    server = _unstarted_server(Router())
    sample = HttpToolsProtocol(server.config, server.server_state, {})
    _require_attributes(sample, "app", "scope", "config", "on_message_complete")
    return type("Protocol", (_HttpProtocol,), {"intercept": staticmethod(intercept)})


def make_default(protocol: type[asyncio.Protocol]) -> None:
    """For the servers that this process starts from now on, as Serve passes on no such option."""
    _require("uvicorn.config:HTTP_PROTOCOLS")["auto"] = protocol


class BackgroundServer:
    """uvicorn's own `serve` would take the process's signals, and wake ten times a second."""

    def __init__(self, app: ASGIApp) -> None:
        self._server = _unstarted_server(app)

    async def start(self, listener: socket.socket) -> None:
        await self._server.startup([listener])
        _require_attributes(self._server, "servers")

    def close(self) -> None:
        if self._server.started:
            for listening in self._server.servers:
                listening.close()
            for connection in list(self._server.server_state.connections):
                connection.shutdown()


def _unstarted_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app, lifespan="off", ws="none", proxy_headers=False, log_config=None, access_log=False
    )
    config.load()
    _require_attributes(config, "loaded_app", "lifespan_class")
    server = uvicorn.Server(config)
    _require_attributes(server, "startup", "started", "server_state")
    _require_attributes(server.server_state, "connections")
    server.lifespan = config.lifespan_class(config)
    return server


class _HttpProtocol(HttpToolsProtocol):
    intercept: Interceptor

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
        app = self.intercept(scope)
        if app is None:
            return self._servers_app(scope, receive, send)
        scope[CONNECTION_KEY] = self._connection
        return app(scope, receive, send)
