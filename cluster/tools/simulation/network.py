"""In place of gRPC and NIXL: messages that take a moment, and links that copies queue for."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from kvtransfer.errors import TransferError
from kvtransfer.memory import BlockMemory
from kvtransfer.peer import ANSWER_S
from kvtransfer.service import TransferService
from protocol import transfer_pb2 as transfer
from protocol import worker_pb2 as pb
from protocol.stream import WorkerEnd

# One way, with gRPC's own time at both ends.
_LATENCY_S = 0.0004


@dataclass(eq=False)
class Port:
    """A worker, as the network sees it. Its address is its id."""

    orders: WorkerEnd
    transfers: TransferService
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Network:
    """It loses nothing. Every message goes through `send`, where a subclass can add faults."""

    def __init__(self, link_gb_per_s: float) -> None:
        self.ports: dict[str, Port] = {}
        self._bytes_per_s = link_gb_per_s * 1e9
        self._sending_until_s: dict[str, float] = defaultdict(float)
        self._receiving_until_s: dict[str, float] = defaultdict(float)

    def send(self, sender: str, receiver: str, deliver: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later(_LATENCY_S, deliver)

    async def hop(self, sender: str, receiver: str) -> None:
        arrived = asyncio.Event()
        self.send(sender, receiver, arrived.set)
        await arrived.wait()

    async def copy(self, holder: str, reader: str, size_bytes: int) -> None:
        """Each worker has one link, which carries a copy each way at a time."""
        now_s = asyncio.get_running_loop().time()
        begins_s = max(now_s, self._sending_until_s[holder], self._receiving_until_s[reader])
        ends_s = begins_s + size_bytes / self._bytes_per_s
        self._sending_until_s[holder] = self._receiving_until_s[reader] = ends_s
        await asyncio.sleep(ends_s - now_s)
        await self.hop(holder, reader)


class SimulatedStream:
    """A router's `Stream`, and also the gRPC context that the worker's end is given."""

    def __init__(self, network: Network, router: str, address: str) -> None:
        self._network = network
        self._router = router
        self._address = address
        # Each delivery takes the oldest message, so that a stream stays in order.
        self._commands_in_flight: deque[pb.Command] = deque()
        self._frames_in_flight: deque[pb.Frame] = deque()
        self._commands: asyncio.Queue[pb.Command] = asyncio.Queue()
        self._on_frame: Callable[[pb.Frame], None] | None = None
        self.broken = asyncio.Event()

    def send(self, command: pb.Command) -> None:
        self._commands_in_flight.append(command)
        self._network.send(self._router, self._address, self._deliver_command)

    async def run(self, on_frame: Callable[[pb.Frame], None]) -> None:
        if (port := self._network.ports.get(self._address)) is None:
            raise ConnectionError("nothing listens there")
        self._on_frame = on_frame
        ends = (port.orders.Connect(None, self), port.closed.wait(), self.broken.wait())
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(each) for each in ends]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self._on_frame = None
            for task in tasks:
                task.cancel()
        raise ConnectionError("the stream ended")

    async def read(self) -> pb.Commands:
        return pb.Commands(commands=[await self._commands.get()])

    async def write(self, frame: pb.Frame) -> None:
        self._frames_in_flight.append(frame)
        self._network.send(self._address, self._router, self._deliver_frame)

    def _deliver_command(self) -> None:
        self._commands.put_nowait(self._commands_in_flight.popleft())

    def _deliver_frame(self) -> None:
        frame = self._frames_in_flight.popleft()
        if self._on_frame is None:
            return
        try:
            self._on_frame(frame)
        except ConnectionError:
            # This is how a router hangs up on a worker that it does not want.
            self._on_frame = None
            self.broken.set()


class SimulatedPeer:
    """Reads as NIXL does: whatever is in the holder's memory, whether the lease holds or not."""

    transport = "nixl"

    def __init__(self, network: Network, reader: str, worker_id: str, address: str) -> None:
        self.worker_id = worker_id
        self._network = network
        self._reader = reader
        self._address = address
        self._port = network.ports.get(address)

    async def pair(self, layout: pb.KvLayout, nixl: object) -> None:
        request = transfer.PairRequest(worker_id=self.worker_id, layout=layout)
        await self._ask(lambda service: service.Pair(request, self))

    async def lend(self, request: transfer.LendRequest) -> transfer.Ticket:
        ticket: transfer.Ticket = await self._ask(lambda service: service.Lend(request, self))
        return ticket

    async def read(
        self, ticket: transfer.Ticket, skip_blocks: int, memory: BlockMemory, into: Sequence[int]
    ) -> float:
        clock = asyncio.get_running_loop().time
        began_s = clock()
        await self._network.copy(self._address, self._reader, len(into) * memory.block_bytes)
        theirs = self._service().memory
        assert theirs is not None
        for source, target in zip(ticket.blocks[skip_blocks:], into, strict=True):
            memory.write(target, theirs.read(source))
        return clock() - began_s

    async def release(self, lease: transfer.LeaseName) -> bool:
        return bool((await self._ask(lambda service: service.release(lease))).held)

    async def renew(self, lease: transfer.LeaseName) -> None:
        await self._ask(lambda service: service.Renew(lease, self))

    async def adopt(self, request: transfer.AdoptRequest, timeout_s: float) -> transfer.AdoptReply:
        reply: transfer.AdoptReply = await self._ask(
            lambda service: service.Adopt(request, self), timeout_s
        )
        return reply

    async def wait_until_gone(self) -> None:
        assert self._port is not None
        await self._port.closed.wait()

    async def close(self) -> None:
        pass

    async def abort(self, _code: object, detail: str) -> NoReturn:
        """As the gRPC context of the holder's service."""
        raise TransferError(detail)

    def _service(self) -> TransferService:
        if self._port is None or self._port.closed.is_set():
            raise TransferError("the peer is gone")
        return self._port.transfers

    async def _ask(
        self, call: Callable[[TransferService], Awaitable[Any]], timeout_s: float = ANSWER_S
    ) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._network.hop(self._reader, self._address)
                answer = await call(self._service())
                await self._network.hop(self._address, self._reader)
                return answer
        raise TransferError("the peer did not answer")
