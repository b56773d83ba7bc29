"""A worker and a router, put together as their servers do it, but on a simulated network."""

import asyncio
import random
from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from cluster.config.blueprint import ROLES
from cluster.tools.simulation.network import Network, Port, SimulatedPeer, SimulatedStream
from kvtransfer.exchange import Exchange
from protocol.stream import WorkerEnd
from router.dispatch.dispatcher import Dispatcher
from router.fleet.connections import Connections
from router.placement.placement import Placement
from router.settings import RouterSpec
from worker.draining import drain
from worker.engines.interface import Engine
from worker.server import WorkerSpec
from worker.settings import EngineSpec, RoleName
from worker.worker import Worker


class SimulatedWorker:
    """A worker on a simulated node of its own."""

    def __init__(
        self,
        worker_id: str,
        spec: WorkerSpec,
        build_engine: Callable[[EngineSpec, Exchange], Engine],
        network: Network,
        rng: random.Random,
    ) -> None:
        self.id = worker_id
        self.spec = spec
        self._network = network
        # The simulated peer is the transport, so no other is to be opened.
        transfer = msgspec.structs.replace(spec.transfer, transport="grpc")
        open_peer = partial(SimulatedPeer, network, worker_id)
        self.exchange = Exchange(worker_id, worker_id, transfer, open_peer, rng)
        self.engine = build_engine(spec.engine, self.exchange)
        role = ROLES[spec.engine.pool.first_role]
        self.worker = Worker(self.engine, role, self.exchange.leases, spec.engine.role_batching)

    async def start(self) -> None:
        await self.worker.start(self.spec.identity(self.id, node=self.id, address=self.id))
        orders = WorkerEnd(self.worker.open_session)
        self._network.ports[self.id] = Port(orders, self.exchange.service)

    def take_role(self, requested: Mapping[str, RoleName]) -> None:
        """As a replica does when it reads the role policy's requests."""
        if role := requested.get(self.id):
            self.worker.change_role(ROLES[role])

    async def drain(self) -> None:
        async def find_peers() -> list[str]:
            return list(self._network.ports)

        await drain(self.worker, find_peers=find_peers)

    async def close(self) -> None:
        if port := self._network.ports.pop(self.id, None):
            port.closed.set()
        await self.exchange.close()
        await self.engine.close()


class SimulatedRouter:
    def __init__(
        self,
        router_id: str,
        spec: RouterSpec,
        network: Network,
        rng: random.Random,
        policy: type[Placement] | None = None,
    ) -> None:
        self.id = router_id
        # The latest stream to each worker's address.
        self.streams: dict[str, SimulatedStream] = {}
        self._network = network
        self.dispatcher = Dispatcher(spec, asyncio.get_running_loop().time, rng, policy)
        self.connections = Connections(self.dispatcher, self._open_stream, spec.model_key)

    def discover(self) -> None:
        self.connections.connect(list(self._network.ports))

    def _open_stream(self, address: str) -> SimulatedStream:
        stream = self.streams[address] = SimulatedStream(self._network, self.id, address)
        return stream
