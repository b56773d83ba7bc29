"""The methods that Ray Serve calls on a worker of either role."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec

from protocol.live import VERSION_VARIABLE, PoolAdapters, follow
from protocol.logs import keep_log_buffers_open, log, log_to_stderr
from protocol.registry import Registry, keep_registered, worker_addresses, worker_entry
from protocol.rpc import Access
from protocol.watchdog import Watchdog
from worker.adapters import has_live_adapters
from worker.draining import FINISH_S, drain
from worker.role import Role
from worker.server import WorkerServer, WorkerSpec, replica_servers
from worker.worker import Worker

_HEALTH_POLL_S = 1


def set_cpu_threads(count: int) -> None:
    """Call this before the engine imports torch. Ray would give each worker one thread.

    The count is not in the replica's Ray options, because it depends on the other pools and on the
    node that built the application, and Serve restarts a replica whose options change.
    """
    os.environ["OMP_NUM_THREADS"] = str(count)


class WorkerReplica:
    # One, or one for each rank of data-parallel attention. They start, drain and fail together.
    _servers: list[WorkerServer]
    _stopping: asyncio.Task[None] | None = None

    async def start(
        self,
        spec: WorkerSpec,
        role: Role,
        host: str,
        access: Access,
        registry: Registry,
        end_process: Callable[[], None],
    ) -> None:
        """After `end_process`, Serve starts another replica in this one's place."""
        log_to_stderr(spec.telemetry)
        # A restarted controller asks each replica for its log file, and stops one that has none.
        keep_log_buffers_open(logging.getLogger("ray.serve"))
        watchdog = Watchdog(f"a worker of the pool {spec.pool_name}", spec.telemetry)
        is_live = has_live_adapters(spec.engine)
        if is_live:
            # Serve still hands out the adapters that the deployment's first replicas had.
            spec = _with_adapters(spec, await asyncio.to_thread(registry.notice, "adapters"))
        self._find_peers = partial(_worker_addresses, registry, spec.model_key)
        self._servers = replica_servers(spec, role, host, access)
        try:
            for server in self._servers:
                await server.start()
        except BaseException:
            await self._close()
            raise
        watchdog.start_heartbeats()
        # Routers discover the workers only now that they can serve.
        loops = []
        for server in self._servers:
            roster, entry = worker_entry(spec.model_key, server.address)
            loops.append(keep_registered(registry, roster, server.worker_id, partial(bytes, entry)))
            if is_live:
                take = partial(_take_adapters, server)
                loops.append(follow(registry, "adapters", server.worker_id, take))
            server.worker.on_drain_request = partial(self._leave, end_process)
        self._loops = [asyncio.create_task(each) for each in loops]

    def run_until_stopped(self, loop: Callable[[Worker], Coroutine[Any, Any, None]]) -> None:
        """Runs `loop` for each of the replica's workers. Call it after `start`."""
        self._loops += [asyncio.create_task(loop(each.worker)) for each in self._servers]

    async def check_health(self) -> None:
        # A restarted controller forgets which replicas it was stopping, and would count this one
        # as running for ever.
        if self._stopping:
            raise RuntimeError("this worker is shutting down")
        self._check_engines()

    async def __del__(self) -> None:
        """Serve awaits this before it removes a replica."""
        if hasattr(self, "_loops"):
            self._stopping = self._stopping or asyncio.create_task(self._stop(FINISH_S))
            await self._stopping

    def _check_engines(self) -> None:
        for server in self._servers:
            server.engine.check_health()

    def _leave(self, end_process: Callable[[], None]) -> None:
        """Serve would take half a minute to act on failed health checks, so the process ends."""
        if not self._stopping:
            self._stopping = asyncio.create_task(self._stop(finish_s=0))
            self._stopping.add_done_callback(lambda _: end_process())

    async def _stop(self, finish_s: float) -> None:
        await self._drain_while_healthy(finish_s)
        for task in self._loops:
            task.cancel()
        await asyncio.wait(self._loops)
        await self._close()

    async def _close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers))

    async def _drain_while_healthy(self, finish_s: float = FINISH_S) -> None:
        """A failed or hung engine finishes nothing, and its replacement needs its GPU."""
        draining = asyncio.gather(
            *(drain(server.worker, finish_s, self._find_peers) for server in self._servers)
        )
        while not draining.done():
            try:
                self._check_engines()
            except Exception as error:
                log.warning(
                    "worker %s is exiting without draining, because its engine failed: %s",
                    self._servers[0].worker_id,
                    error,
                )
                draining.cancel()
                await asyncio.gather(draining, return_exceptions=True)
                return
            await asyncio.wait([draining], timeout=_HEALTH_POLL_S)
        await draining


async def _worker_addresses(registry: Registry, model_key: str) -> list[str]:
    return (await asyncio.to_thread(worker_addresses, registry, [model_key]))[model_key]


async def _take_adapters(server: WorkerServer, text: bytes) -> None:
    if (sources := _own_adapters(text)) is not None:
        await server.adapters.update(sources)


def _own_adapters(text: bytes | None) -> dict[str, str] | None:
    pools = msgspec.json.decode(text or b"{}", type=PoolAdapters)
    return pools.get(os.environ.get(VERSION_VARIABLE, ""))


def _with_adapters(spec: WorkerSpec, text: bytes | None) -> WorkerSpec:
    if (sources := _own_adapters(text)) is None:
        return spec
    pool = msgspec.structs.replace(spec.engine.pool, adapters=sources)
    return dataclasses.replace(spec, engine=dataclasses.replace(spec.engine, pool=pool))
