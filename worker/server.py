"""A whole worker behind one gRPC port. It knows nothing of Ray."""

import os
import secrets
from dataclasses import dataclass

from kvtransfer.exchange import Exchange
from kvtransfer.settings import TransferSettings
from protocol.logs import log
from protocol.rpc import create_server
from protocol.stream import WorkerEnd
from protocol.transfer_pb2_grpc import add_TransferServicer_to_server
from protocol.worker_pb2 import Hello
from protocol.worker_pb2_grpc import add_WorkerServicer_to_server
from worker.engines.factory import create_engine
from worker.role import Role
from worker.settings import EngineSpec
from worker.worker import Worker


@dataclass(frozen=True)
class WorkerSpec:
    pool_name: str
    engine: EngineSpec
    transfer: TransferSettings


class WorkerServer:
    """Build it on the event loop that is to run it."""

    def __init__(self, spec: WorkerSpec, role: Role, host: str, secret: str) -> None:
        self.worker_id = f"{spec.pool_name}-{secrets.token_hex(4)}"
        self._identity = Hello(
            worker_id=self.worker_id, pool=spec.pool_name, node=host, pid=os.getpid()
        )
        self._server, self.address = create_server(host, secret)
        self.exchange = Exchange(self.worker_id, self.address, secret, spec.transfer)
        self.engine = create_engine(spec.engine, self.exchange)
        self._worker = Worker(self.engine, role, self.exchange.leases)
        add_TransferServicer_to_server(self.exchange.service, self._server)
        add_WorkerServicer_to_server(WorkerEnd(self._worker.open_session), self._server)

    async def start(self) -> None:
        """Returns once the engine is loaded and warm; no caller is answered before."""
        await self._worker.start(self._identity)
        await self._server.start()
        info = self._worker.info
        log.info(
            "worker %s is ready: %s engine, KV for %d tokens in %s",
            self.worker_id,
            info.layout.engine,
            info.total_blocks * info.layout.block_tokens,
            info.layout.kv_dtype,
        )

    async def close(self) -> None:
        await self._server.stop(grace=None)
        await self.exchange.close()
        await self.engine.close()
