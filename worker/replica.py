"""The methods that Ray Serve calls on a worker of either role."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Callable

import msgspec

from protocol.live import VERSION_VARIABLE, PoolAdapters, follow
from protocol.logs import keep_log_buffers_open, log, log_to_stderr
from protocol.registry import Registry, keep_registered, worker_entry
from protocol.rpc import Access
from protocol.watchdog import Watchdog
from worker.adapters import has_live_adapters
from worker.draining import FINISH_S, drain
from worker.role import Role
from worker.server import WorkerServer, WorkerSpec

_HEALTH_POLL_S = 1


def set_cpu_threads(count: int) -> None:
    """Call this before the engine imports torch. Ray would give each worker one thread.

    The count is not in the replica's Ray options, because it depends on the other pools and on the
    node that built the application, and Serve restarts a replica whose options change.
    """
    os.environ["OMP_NUM_THREADS"] = str(count)


class WorkerReplica:
    _server: WorkerServer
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
        self._server = WorkerServer(spec, role, host, access)
        try:
            await self._server.start()
        except BaseException:
            await self._server.close()
            raise
        watchdog.start_heartbeats()
        # Routers discover the worker only now that it can serve.
        roster, entry = worker_entry(spec.model_key, self._server.address)
        worker_id = self._server.worker_id
        loops = [keep_registered(registry, roster, worker_id, lambda: entry)]
        if is_live:
            loops.append(follow(registry, "adapters", worker_id, self._take_adapters))
        self._loops = [asyncio.create_task(each) for each in loops]
        self._server.worker.on_drain_request = lambda: self._leave(end_process)

    async def check_health(self) -> None:
        # A restarted controller forgets which replicas it was stopping, and would count this one
        # as running for ever.
        if self._stopping:
            raise RuntimeError("this worker is shutting down")
        self._server.engine.check_health()

    async def __del__(self) -> None:
        """Serve awaits this before it removes a replica."""
        if hasattr(self, "_loops"):
            self._stopping = self._stopping or asyncio.create_task(self._stop(FINISH_S))
            await self._stopping

    async def _take_adapters(self, text: bytes) -> None:
        if (sources := _own_adapters(text)) is not None:
            await self._server.adapters.update(sources)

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
        await self._server.close()

    async def _drain_while_healthy(self, finish_s: float = FINISH_S) -> None:
        """A failed or hung engine finishes nothing, and its replacement needs its GPU."""
        draining = asyncio.create_task(drain(self._server.worker, finish_s))
        while not draining.done():
            try:
                self._server.engine.check_health()
            except Exception as error:
                log.warning(
                    "worker %s is exiting without draining, because its engine failed: %s",
                    self._server.worker_id,
                    error,
                )
                draining.cancel()
                return
            await asyncio.wait([draining], timeout=_HEALTH_POLL_S)
        await draining


def _own_adapters(text: bytes | None) -> dict[str, str] | None:
    pools = msgspec.json.decode(text or b"{}", type=PoolAdapters)
    return pools.get(os.environ.get(VERSION_VARIABLE, ""))


def _with_adapters(spec: WorkerSpec, text: bytes | None) -> WorkerSpec:
    if (sources := _own_adapters(text)) is None:
        return spec
    pool = msgspec.structs.replace(spec.engine.pool, adapters=sources)
    return dataclasses.replace(spec, engine=dataclasses.replace(spec.engine, pool=pool))
