"""The methods that Ray Serve calls on a worker of either role."""

import asyncio

from protocol.board import Board, keep_posted
from protocol.logs import log_to_stderr
from protocol.rpc import Access
from worker.draining import drain
from worker.role import Role
from worker.server import WorkerServer, WorkerSpec


class WorkerReplica:
    _server: WorkerServer
    _serving = False

    async def start(
        self, spec: WorkerSpec, role: Role, host: str, access: Access, board: Board
    ) -> None:
        log_to_stderr(spec.telemetry)
        self._server = WorkerServer(spec, role, host, access)
        try:
            await self._server.start()
        except BaseException:
            await self._server.close()
            raise
        # Only now do routers learn of it.
        entry = self._server.address.encode
        self._posting = asyncio.create_task(
            keep_posted(board, "workers", self._server.worker_id, entry)
        )
        self._serving = True

    async def check_health(self) -> None:
        # A controller that restarts forgets what it was stopping, and would count it for ever.
        if not self._serving:
            raise RuntimeError("this worker was told to stop")
        self._server.engine.check_health()

    async def __del__(self) -> None:
        """Serve awaits this before it removes a replica."""
        if self._serving:
            self._serving = False
            await drain(self._server.worker)
            self._posting.cancel()
            await asyncio.wait([self._posting])
            await self._server.close()
