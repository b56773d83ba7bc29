"""A whole worker behind one gRPC port. It knows nothing of Ray."""

import asyncio
import os
import random
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from kvtransfer.exchange import Exchange
from kvtransfer.peer import GrpcPeer
from kvtransfer.settings import TransferSettings
from protocol.errors import SetupError
from protocol.logs import log
from protocol.model import read_tokenizer_digest
from protocol.rpc import Access
from protocol.stream import WorkerEnd
from protocol.telemetry import TelemetrySettings
from protocol.transfer_pb2_grpc import add_TransferServicer_to_server
from protocol.worker_pb2 import Hello
from protocol.worker_pb2_grpc import add_WorkerServicer_to_server
from worker.adapters import LiveAdapters
from worker.engines.definition import EngineFactory
from worker.engines.registry import engine_definition
from worker.role import Role
from worker.settings import EngineSpec
from worker.signatures import verify_pool
from worker.worker import Worker


@dataclass(frozen=True)
class WorkerSpec:
    pool_name: str
    engine: EngineSpec
    transfer: TransferSettings
    telemetry: TelemetrySettings = field(default_factory=TelemetrySettings)
    # The name of its model under `models`, or empty for the main model.
    model_key: str = ""

    def identity(self, worker_id: str, node: str, address: str) -> Hello:
        return Hello(
            worker_id=worker_id,
            pool=self.pool_name,
            model_key=self.model_key,
            node=node,
            pid=os.getpid(),
            address=address,
            step_tokens=self.engine.batching.step_tokens,
            max_sequences=self.engine.batching.max_sequences,
        )

    def new_id(self) -> str:
        return f"{self.pool_name}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class DataParallelRank:
    """One of several workers in a replica."""

    replica_id: str
    number: int
    create_engine: EngineFactory


class WorkerServer:
    """Build it on the event loop that is to run it."""

    def __init__(
        self,
        spec: WorkerSpec,
        role: Role,
        host: str,
        access: Access,
        rank: DataParallelRank | None = None,
    ) -> None:
        self.worker_id = f"{rank.replica_id}-rank{rank.number}" if rank else spec.new_id()
        self._loads_model = rank is None or rank.number == 0
        self._spec = spec.engine
        self._server, self.address = access.create_server(host)
        self._identity = spec.identity(self.worker_id, host, self.address)
        open_peer = partial(GrpcPeer, access, spec.transfer)
        self.exchange = Exchange(
            self.worker_id, self.address, spec.transfer, open_peer, random.Random()
        )
        if rank:
            self._identity.replica_id = rank.replica_id
            self.engine = rank.create_engine(self.exchange)
        else:
            self.engine = engine_definition(spec.engine.name).create(spec.engine, self.exchange)
        self.worker = Worker(self.engine, role, self.exchange.leases, spec.engine.role_batching)
        self.adapters = LiveAdapters(self.worker, spec.engine)
        add_TransferServicer_to_server(self.exchange.service, self._server)
        add_WorkerServicer_to_server(WorkerEnd(self.worker.open_session), self._server)

    async def start(self) -> None:
        """Returns once the engine is loaded and warm; no caller is answered before."""
        if self._loads_model:
            await asyncio.to_thread(verify_pool, self._spec)
        # An engine can be profiled with no tokeniser, though no router could start on that model.
        with suppress(SetupError):
            digest = await asyncio.to_thread(read_tokenizer_digest, self._spec.model)
            self._identity.tokenizer_digest = digest
        await self.worker.start(self._identity)
        await self._server.start()
        info = self.worker.info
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


def replica_servers(spec: WorkerSpec, role: Role, host: str, access: Access) -> list[WorkerServer]:
    """The workers of one Serve replica. They are to be started in order, and closed together."""
    definition = engine_definition(spec.engine.name)
    if definition.workers_per_replica(spec.engine.pool) == 1:
        return [WorkerServer(spec, role, host, access)]
    replica_id = spec.new_id()
    return [
        WorkerServer(spec, role, host, access, DataParallelRank(replica_id, number, factory))
        for number, factory in enumerate(definition.rank_factories(spec.engine))
    ]
