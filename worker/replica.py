"""The methods that Ray Serve calls on a worker of either role."""

import asyncio
import logging
import os

from protocol.logs import keep_log_buffers_open, log, log_to_stderr
from protocol.registry import Registry, keep_registered, worker_entry
from protocol.rpc import Access
from protocol.watchdog import Watchdog
from worker.draining import drain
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
    _serving = False

    async def start(
        self, spec: WorkerSpec, role: Role, host: str, access: Access, registry: Registry
    ) -> None:
        log_to_stderr(spec.telemetry)
        # A restarted controller asks each replica for its log file, and stops one that has none.
        keep_log_buffers_open(logging.getLogger("ray.serve"))
        watchdog = Watchdog(f"a worker of the pool {spec.pool_name}", spec.telemetry)
        self._server = WorkerServer(spec, role, host, access)
        try:
            await self._server.start()
        except BaseException:
            await self._server.close()
            raise
        watchdog.start_heartbeats()
        # Routers discover the worker only now that it can serve.
        roster, entry = worker_entry(spec.model_key, self._server.address)
        self._registration = asyncio.create_task(
            keep_registered(registry, roster, self._server.worker_id, lambda: entry)
        )
        self._serving = True

    async def check_health(self) -> None:
        # A restarted controller forgets which replicas it was stopping, and would count this one
        # as running for ever.
        if not self._serving:
            raise RuntimeError("this worker is shutting down")
        self._server.engine.check_health()

    async def __del__(self) -> None:
        """Serve awaits this before it removes a replica."""
        if self._serving:
            self._serving = False
            await self._drain_while_healthy()
            self._registration.cancel()
            await asyncio.wait([self._registration])
            await self._server.close()

    async def _drain_while_healthy(self) -> None:
        """A failed or hung engine finishes nothing, and its replacement needs its GPU."""
        draining = asyncio.create_task(drain(self._server.worker))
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
