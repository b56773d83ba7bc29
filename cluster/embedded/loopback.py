"""Binds to loopback the ports that Serve has no setting for.

Ray runs `confine` first in each of its worker processes. It patches Ray's and gRPC's private
modules, and refuses a release in which it cannot find what it has to change. A test checks every
listening socket of a live cluster.
"""

import re
from typing import Any

from cluster.ray import compat
from protocol.grpc_compat import async_server_class

_LOOPBACK = "127.0.0.1"
# HAProxy's front ends listen where the operator asks, with `--host`.
_INTENDED_BINDS = (f"{_LOOPBACK}:", "unix@", "{{ config.frontend_host", "{{ config.grpc_frontend_")


def confine() -> None:
    """Raises SetupError if this release of Ray would be left with a port on every interface."""
    _confine_grpc_servers()
    _confine_haproxy_itself()
    _confine_haproxy_metrics()
    _confine_http_behind_haproxy()


def _confine_grpc_servers() -> None:
    """Every replica has a gRPC server, for calls through deployment handles."""
    server_type = async_server_class(compat.KEEP_ON_LOOPBACK)
    add_port = server_type.add_insecure_port

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, re.sub(r"^(\[::\]|0\.0\.0\.0):", f"{_LOOPBACK}:", address))

    server_type.add_insecure_port = add_loopback_port


def _confine_haproxy_itself() -> None:
    """In Ray 2.55 its statistics, its metrics and its socket for syslog are on every interface."""
    template = compat.HAPROXY_TEMPLATE_WITH_BINDS.get()
    template = re.sub(r"\bbind \*?:", f"bind {_LOOPBACK}:", template)
    for address in re.findall(r"(?m)^\s*bind (.*)", template):
        if not address.startswith(_INTENDED_BINDS):
            difference = f"HAProxy would also listen on {address}"
            raise compat.unsupported_ray(difference, compat.KEEP_ON_LOOPBACK)
    template = re.sub(r"(?m)^ *log 127\.0\.0\.1:.*\n", "", template)
    compat.HAPROXY_TEMPLATE_WITH_BINDS.replace(template)


def _confine_haproxy_metrics() -> None:
    """Where HAProxy has its metrics on a Unix socket, its manager serves them on a port."""
    if "bind unix@" in compat.HAPROXY_TEMPLATE_WITH_BINDS.get():
        start = compat.START_HAPROXY_METRICS_SERVER.get()

        def start_on_loopback(*arguments: Any, addr: str = "", **keywords: Any) -> Any:
            return start(*arguments, addr=_LOOPBACK, **keywords)

        compat.START_HAPROXY_METRICS_SERVER.replace(start_on_loopback)


def _confine_http_behind_haproxy() -> None:
    """Routers and Serve's fallback proxy bind the public host, where HAProxy does not look."""
    for name in (compat.START_REPLICA_HTTP_SERVER, compat.START_PROXY_HTTP_SERVER):
        start = name.get()

        def start_on_loopback(app: Any, http_options: Any, _start: Any = start, **kw: Any) -> Any:
            return _start(app, http_options.model_copy(update={"host": _LOOPBACK}), **kw)

        name.replace(start_on_loopback)
