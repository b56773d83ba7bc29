"""Serve's manager of a node's HAProxy, extended to bring a failed HAProxy back quickly.

Serve's own answer to a dead HAProxy is to replace the manager too. That takes seconds, needs the
controller, and starts an HAProxy that answers 404 until it has been told the routes.
"""

import asyncio
import json
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from cluster.ray import compat
from cluster.ray.haproxy_grpc import GRPC_TEMPLATE, GrpcRouters
from cluster.ray.https import Certificate, with_https
from cluster.ray.registry import RayRegistry
from protocol.logs import log, log_to_stderr
from protocol.telemetry import TelemetrySettings
from protocol.watchdog import Watchdog

_Base: Any = compat.HAPROXY_MANAGER_CLASS.get()

# From a connection's opening, or a later request's first byte, to the end of the headers. Without
# it, a client that sends nothing, or a byte now and then, keeps its connection.
HEADER_TIMEOUT_S = 30
_CHECK_INTERVAL_S = 0.25
# HAProxy aborts by itself if one of its threads is stuck, which leaves only a stopped process.
_STOPPED_LIMIT_S = 5
_STARTING = "the proxy is still starting and has no routers yet; retry shortly"
# Each protocol's error, by the condition that finds its paths: Triton's, TGI's and OpenAI's.
_NO_ROUTES = {
    "if { path_reg ^/v2(/|$) }": {"error": _STARTING},
    "if { path / /generate /generate_stream /info }": {
        "error": _STARTING,
        "error_type": "overloaded",
    },
    "": {
        "error": {"message": _STARTING, "type": "server_error", "param": None, "code": "not_ready"}
    },
}


def with_503_until_routed(template: str) -> str:
    """Clients' SDKs retry a 503, but take a 404 as final. `template` is HAProxy's configuration."""
    unavailable = "\n    ".join(
        "http-request return status 503 hdr retry-after 1 content-type application/json "
        f"string '{json.dumps(error)}' {condition}"
        for condition, error in _NO_ROUTES.items()
    )
    template, count = re.subn(
        r"http-request return status 404 .*",
        lambda rule: f"{{% if backends %}}{rule[0]}{{% else %}}{unavailable}{{% endif %}}",
        template,
    )
    if not count:
        difference = "HAProxy's configuration has no rule for unknown paths"
        raise compat.unsupported_ray(difference, compat.SUPERVISE_HAPROXY)
    return template


# Computed on import, so that an unsupported Ray stops the controller, and not each manager.
_TEMPLATE = with_https(with_503_until_routed(compat.HAPROXY_TEMPLATE.get())) + GRPC_TEMPLATE
_Config = compat.HAPROXY_CONFIG.get()


def _config(certificate: Certificate, grpc_routers: GrpcRouters, **keywords: Any) -> Any:
    config = _Config(timeout_http_request_s=HEADER_TIMEOUT_S, **keywords)
    config.certificate, config.grpc_routers = certificate, grpc_routers
    return config


class HAProxyManager(_Base):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        log_to_stderr(TelemetrySettings())
        compat.HAPROXY_TEMPLATE.replace(_TEMPLATE)
        certificate = Certificate.announced()
        grpc_routers = GrpcRouters(RayRegistry)
        compat.HAPROXY_CONFIG.replace(partial(_config, certificate, grpc_routers))
        super().__init__(*arguments, **keywords)
        self._managed = compat.ManagedHAProxy(self)
        # So that a new router takes gRPC calls from the reload that removes the one it replaces.
        self._managed.before_each_reload(partial(grpc_routers.update, self._managed))
        _kill_orphans(self._managed.config_path)
        self._is_shutting_down = False
        loop = self._managed.event_loop
        self._supervising = loop.create_task(self._supervise())
        self._following = loop.create_task(
            certificate.follow(self._managed.reload_lock, self._managed.reload)
        )
        self._following_grpc = loop.create_task(grpc_routers.follow(self._managed))
        loop.call_soon_threadsafe(Watchdog("HAProxy's manager").start_heartbeats)

    async def check_health(self) -> bool:
        # Otherwise Serve could count three failures while HAProxy is restarting.
        await self._restart_if_dead()
        return bool(await super().check_health())

    async def shutdown(self) -> None:
        self._is_shutting_down = True
        self._following.cancel()
        self._following_grpc.cancel()
        await super().shutdown()

    async def _supervise(self) -> None:
        stopped_checks: Counter[Any] = Counter()
        while not self._is_shutting_down:
            processes = filter(_is_stopped, [self._managed.process, *self._managed.old_processes])
            stopped_checks = Counter({each: stopped_checks[each] + 1 for each in processes})
            for process, checks in stopped_checks.items():
                if checks * _CHECK_INTERVAL_S >= _STOPPED_LIMIT_S:
                    log.error("killing HAProxy (pid %d), because it is frozen", process.pid)
                    process.kill()
            # Serve has logged the cause, and replaces this manager if HAProxy stays down.
            with suppress(OSError, RuntimeError):
                await self._restart_if_dead()
            await asyncio.sleep(_CHECK_INTERVAL_S)

    async def _restart_if_dead(self) -> None:
        if self._exit_status() is None:
            return
        async with self._managed.reload_lock:
            if (status := self._exit_status()) is not None:
                log.error("HAProxy exited with status %d, and is being restarted", status)
                await self._managed.start()

    def _exit_status(self) -> int | None:
        """None unless HAProxy has exited when it should be running."""
        process = self._managed.process
        return None if process is None or self._is_shutting_down else process.returncode


def _is_stopped(process: asyncio.subprocess.Process | None) -> bool:
    if process is not None and process.returncode is None:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    return False


def _kill_orphans(config_path: str) -> None:
    """Older releases of Ray leave a killed manager's HAProxy on the port, with stale routes."""
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "haproxy" and config_path in (process.info["cmdline"] or ()):
            with suppress(psutil.Error):
                parent = process.parent()
                if parent is None or not parent.name().startswith("ray::"):
                    process.kill()
