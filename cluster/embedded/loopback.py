"""Moves to loopback the ports that Serve has no setting for.

Ray runs `confine` in each of its workers before anything else. It reaches into Ray's private
modules, so it skips what a release lacks; a test checks every listening socket of a live cluster.
"""

import re
from contextlib import suppress
from typing import Any

_LOOPBACK = "127.0.0.1"


def confine() -> None:
    _confine_grpc_servers()
    with suppress(ImportError, AttributeError):
        _confine_haproxy_metrics()
    with suppress(ImportError, AttributeError):
        _confine_haproxy_itself()
    with suppress(ImportError, AttributeError):
        _confine_http_behind_haproxy()


def _confine_grpc_servers() -> None:
    """Every replica has one for calls through handles."""
    from grpc.aio._server import Server

    server_type: Any = Server
    add_port = server_type.add_insecure_port

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, address.replace("[::]:", f"{_LOOPBACK}:"))

    server_type.add_insecure_port = add_loopback_port


def _confine_haproxy_metrics() -> None:
    from ray.serve._private import haproxy

    module: Any = haproxy
    start = module.start_metrics_wsgi_server
    module.start_metrics_wsgi_server = lambda *args, **kw: start(*args, **kw | {"addr": _LOOPBACK})


def _confine_haproxy_itself() -> None:
    """In Ray 2.55 its statistics, its metrics and its socket for syslog are on every interface."""
    from ray.serve._private import haproxy

    module: Any = haproxy
    template = re.sub(r"\bbind \*?:", f"bind {_LOOPBACK}:", module.HAPROXY_CONFIG_TEMPLATE)
    module.HAPROXY_CONFIG_TEMPLATE = re.sub(r"(?m)^ *log 127\.0\.0\.1:.*\n", "", template)


def _confine_http_behind_haproxy() -> None:
    """Routers and Serve's fallback proxy bind the public host, where HAProxy does not look."""
    from ray.serve._private import proxy, replica

    modules: list[Any] = [replica, proxy]
    start = modules[0].start_asgi_http_server

    def start_on_loopback(app: Any, http_options: Any, **keywords: Any) -> Any:
        return start(app, http_options.model_copy(update={"host": _LOOPBACK}), **keywords)

    for module in modules:
        module.start_asgi_http_server = start_on_loopback
