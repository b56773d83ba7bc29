"""`router.grpc_port`, on which each node's HAProxy spreads gRPC calls over all the routers.

Serve tells HAProxy which routers to use, but only of their HTTP ports. Each router registers its
gRPC address and the public port, so a change of the port rolls out with the routers. Serve's own
gRPC proxy is not used: Ray 2.55 has none in HAProxy, and its port is fixed when Serve starts.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec

from cluster.ray.compat import ManagedHAProxy
from protocol.logs import log
from protocol.registry import POST_INTERVAL_S, Registry

# It is appended to Serve's template, and reads a `GrpcRouters` from `config.grpc_routers`.
GRPC_TEMPLATE = """
{%- set routers = config.grpc_routers.by_server %}
{%- set unavailable = "content-type application/grpc hdr grpc-status 14 hdr grpc-message" %}
{%- for port in config.grpc_routers.ports %}
global
    # A client queues its calls beyond this, which is 100 by default.
    tune.h2.max-concurrent-streams 4096
listen baton_grpc_{{ port }}
    bind {{ config.frontend_host }}:{{ port }}
    {%- if config.certificate.path %} ssl crt {{ config.certificate.path }} alpn h2
    {%- else %} proto h2{% endif %}
    {%- if config.certificate.is_missing %}
    http-request return {{ unavailable }} 'router.https has no certificate'
    {%- endif %}
    http-request return {{ unavailable }} 'no router can take the call; try again' \
if { nbsrv(baton_grpc_{{ port }}) eq 0 }
    # On a shared connection, a client that stops reading would hold up other clients' calls.
    http-reuse never
    # Serve turns these into 500. A gRPC client takes them as UNAVAILABLE, which it may retry.
    {%- for status in (502, 503, 504) %}
    http-error status {{ status }}
    {%- endfor %}
    {%- for backend in backends %}
    {%- for server in backend.servers if server.name in routers %}
    {%- if routers[server.name].grpc_port == port %}
    server {{ server.name }} {{ routers[server.name].grpc_address }} proto h2 \
track {{ backend.name }}/{{ server.name }}
    {%- endif %}
    {%- endfor %}
    {%- endfor %}
{%- endfor %}
"""


class RouterIdentity(msgspec.Struct):
    id: str
    grpc_port: int | None = None
    grpc_address: str | None = None


class _Entry(msgspec.Struct):
    identity: RouterIdentity


class GrpcRouters:
    """What one node's HAProxy knows of the routers' gRPC servers."""

    def __init__(self, open_registry: Callable[[str], Registry]) -> None:
        # By the name that Serve gives the router in HAProxy's configuration.
        self.by_server: dict[str, RouterIdentity] = {}
        # The ports for HAProxy to listen on. There are two while a change of port rolls out.
        self.ports: list[int] = []
        self._open_registry = open_registry
        self._is_usable: dict[int, bool] = {}

    async def update(self, haproxy: ManagedHAProxy) -> bool:
        """Returns whether anything changed. The registry is read only if a replica is new."""
        servers, before = haproxy.servers, (self.by_server, self.ports)
        known = {name: each for name, each in self.by_server.items() if name in servers}
        for app_name in {app_name for name, app_name in servers.items() if name not in known}:
            for router in await asyncio.to_thread(self._registered, app_name):
                # Serve's name for a replica ends as the router's id does.
                known |= {name: router for name in servers if name.endswith(f"-{router.id}")}
        wanted = {each.grpc_port for each in known.values() if each.grpc_port is not None}
        self.by_server = known
        self.ports = [port for port in sorted(wanted) if self._can_listen(haproxy.host, port)]
        return (self.by_server, self.ports) != before

    async def follow(self, haproxy: ManagedHAProxy) -> NoReturn:
        """Catches up on a router that registered late, or a port that has come free."""
        needs_reload = False
        while True:
            await asyncio.sleep(POST_INTERVAL_S)
            # The next round tries again. Serve has logged the cause of a reload that failed.
            with suppress(OSError, RuntimeError):
                async with haproxy.reload_lock:
                    needs_reload |= await self.update(haproxy)
                    if needs_reload:
                        await haproxy.reload()
                        needs_reload = False

    def _registered(self, app_name: str) -> list[RouterIdentity]:
        try:
            entries = self._open_registry(app_name).entries("routers")
        except ConnectionError as error:
            log.debug("%s", error)
            return []
        return [msgspec.json.decode(each, type=_Entry).identity for each in entries]

    def _can_listen(self, host: str, port: int) -> bool:
        """A port that HAProxy cannot bind would fail each reload, and so harm the HTTP API too."""
        if not self._is_usable.get(port):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                with socket.socket(family) as probe:
                    # As HAProxy sets them.
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                    probe.bind((host, port))
            except OSError as error:
                if port not in self._is_usable:
                    log.error("HAProxy cannot listen on router.grpc_port %d: %s", port, error)
                self._is_usable[port] = False
            else:
                self._is_usable[port] = True
        return self._is_usable[port]
