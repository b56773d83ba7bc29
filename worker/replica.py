"""The methods that Ray Serve calls on a worker of either role."""

from protocol.logs import log_to_stderr
from worker.role import Role
from worker.server import WorkerServer, WorkerSpec


class WorkerReplica:
    _server: WorkerServer | None = None

    async def start(self, spec: WorkerSpec, role: Role, host: str, secret: str) -> None:
        log_to_stderr()
        self._server = WorkerServer(spec, role, host, secret)
        await self._server.start()

    async def address(self) -> str:
        assert self._server is not None
        return self._server.address

    async def check_health(self) -> None:
        assert self._server is not None
        self._server.engine.check_health()

    async def __del__(self) -> None:
        if self._server is not None:
            server, self._server = self._server, None
            await server.close()
