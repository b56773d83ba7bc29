"""Moves to loopback the ports that Serve has no setting for.

Ray runs `confine` in each of its workers before anything else. It reaches into Ray's private
modules, and refuses a release in which it cannot find what it has to change. A test checks every
listening socket of a live cluster.
"""

import inspect
import re
from typing import Any

from cluster.ray.compat import require, unsupported_ray

_LOOPBACK = "127.0.0.1"
_PURPOSE = "keep its ports on loopback"
_HAPROXY = "ray.serve._private.haproxy"
# HAProxy's front ends listen where the operator asks, with `--host`.
_INTENDED_BINDS = (f"{_LOOPBACK}:", "unix@", "{{ config.frontend_host", "{{ config.grpc_frontend_")


def confine() -> None:
    """Raises SetupError if this release of Ray would be left with a port on every interface."""
    _confine_grpc_servers()
    _confine_haproxy_itself()
    _confine_haproxy_metrics()
    _confine_http_behind_haproxy()


def _confine_grpc_servers() -> None:
    """Every replica has one for calls through handles."""
    from grpc.aio._server import Server

    server_type: Any = Server
    add_port = server_type.add_insecure_port

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, re.sub(r"^(\[::\]|0\.0\.0\.0):", f"{_LOOPBACK}:", address))

    server_type.add_insecure_port = add_loopback_port


def _confine_haproxy_itself() -> None:
    """In Ray 2.55 its statistics, its metrics and its socket for syslog are on every interface."""
    template = require(f"{_HAPROXY}:HAPROXY_CONFIG_TEMPLATE", _PURPOSE)
    template = re.sub(r"\bbind \*?:", f"bind {_LOOPBACK}:", template)
    for address in re.findall(r"(?m)^\s*bind (.*)", template):
        if not address.startswith(_INTENDED_BINDS):
            raise unsupported_ray(f"HAProxy would also listen on {address}", _PURPOSE)
    template = re.sub(r"(?m)^ *log 127\.0\.0\.1:.*\n", "", template)
    require(_HAPROXY, _PURPOSE).HAPROXY_CONFIG_TEMPLATE = template


def _confine_haproxy_metrics() -> None:
    """Where HAProxy has its metrics on a Unix socket, its manager serves them on a port."""
    haproxy = require(_HAPROXY, _PURPOSE)
    if "bind unix@" in haproxy.HAPROXY_CONFIG_TEMPLATE:
        start = _require_function(f"{_HAPROXY}:start_metrics_wsgi_server", "addr")

        def start_on_loopback(*arguments: Any, addr: str = "", **keywords: Any) -> Any:
            return start(*arguments, addr=_LOOPBACK, **keywords)

        haproxy.start_metrics_wsgi_server = start_on_loopback


def _confine_http_behind_haproxy() -> None:
    """Routers and Serve's fallback proxy bind the public host, where HAProxy does not look."""
    for module in ("ray.serve._private.replica", "ray.serve._private.proxy"):
        start = _require_function(f"{module}:start_asgi_http_server", "http_options")

        def start_on_loopback(app: Any, http_options: Any, _start: Any = start, **kw: Any) -> Any:
            return _start(app, http_options.model_copy(update={"host": _LOOPBACK}), **kw)

        require(module, _PURPOSE).start_asgi_http_server = start_on_loopback


def _require_function(name: str, parameter: str) -> Any:
    function = require(name, _PURPOSE)
    if parameter not in inspect.signature(function).parameters:
        raise unsupported_ray(f"{name.replace(':', '.')} takes no {parameter}", _PURPOSE)
    return function
