"""The methods that Ray Serve calls on a worker of either role."""

from protocol.logs import log_to_stderr
from protocol.rpc import Access
from worker.draining import drain
from worker.role import Role
from worker.server import WorkerServer, WorkerSpec


class WorkerReplica:
    _server: WorkerServer
    _serving = False

    async def start(self, spec: WorkerSpec, role: Role, host: str, access: Access) -> None:
        log_to_stderr(spec.telemetry)
        self._server = WorkerServer(spec, role, host, access)
        try:
            await self._server.start()
        except BaseException:
            await self._server.close()
            raise
        self._serving = True

    async def address(self) -> str:
        return self._server.address

    async def check_health(self) -> None:
        self._server.engine.check_health()

    async def __del__(self) -> None:
        """Serve awaits this before it removes a replica."""
        if self._serving:
            self._serving = False
            await drain(self._server.worker)
            await self._server.close()
