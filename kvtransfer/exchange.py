"""All that an engine needs to offer its KV to other workers and to fetch theirs."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from kvtransfer.errors import TransferError
from kvtransfer.leases import LeaseTable
from kvtransfer.memory import BlockMemory
from kvtransfer.meter import SLOW_GPU_GB_PER_S, SLOW_HOST_GB_PER_S, TransferMeter
from kvtransfer.nixl_transport import NixlTransport
from kvtransfer.peer import Peer
from kvtransfer.service import TransferService
from kvtransfer.settings import TransferSettings
from protocol.errors import SetupError
from protocol.logs import log
from protocol.transfer_pb2 import LeaseName, Ticket
from protocol.worker_pb2 import KvLayout

T = TypeVar("T")


@dataclass(frozen=True)
class Pulled:
    transport: str
    # The copy alone, without pairing and the lease call.
    copy_s: float


def parse_ticket(data: bytes) -> Ticket:
    try:
        return Ticket.FromString(data)
    except DecodeError:
        raise TransferError("the ticket is malformed") from None


class Exchange:
    """One for each worker, used on its event loop."""

    def __init__(
        self, worker_id: str, address: str, secret: str, settings: TransferSettings
    ) -> None:
        self.settings = settings
        self.leases = LeaseTable(time.monotonic, settings.lease_s)
        self.service = TransferService(worker_id, self.leases)
        self.meter = TransferMeter(time.monotonic, SLOW_GPU_GB_PER_S)
        self._worker_id = worker_id
        self._address = address
        self._secret = secret
        self._nixl: NixlTransport | None = None
        self._peers: dict[str, asyncio.Task[Peer]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    async def open(self, layout: KvLayout, memory: BlockMemory | None) -> None:
        """`memory` is None for an engine that moves the bytes itself."""
        self.service.layout = layout
        self.service.memory = memory
        self._spawn(self._expire_leases())
        if memory is None:
            return
        if memory.gpu_index is None:
            self.meter = TransferMeter(time.monotonic, SLOW_HOST_GB_PER_S)
        if self.settings.transport != "grpc":
            await self._open_nixl(memory)

    def offer(
        self,
        order_id: int,
        tokens: int,
        on_end: Callable[[], None],
        *,
        blocks: Sequence[int] = (),
        engine_state: bytes = b"",
    ) -> bytes:
        """Lease the KV of an order's first `tokens` tokens, and return its ticket.

        `on_end` is called once: when the reader or the router releases the lease, or it expires.
        """
        self.leases.grant(order_id, blocks, on_end)
        return Ticket(
            lease=LeaseName(worker_id=self._worker_id, order_id=order_id),
            address=self._address,
            tokens=tokens,
            blocks=blocks,
            engine_state=engine_state,
        ).SerializeToString()

    async def pair(self, ticket: Ticket) -> Peer:
        """The ticket's holder, once it is known to be compatible. Raises TransferError."""
        holder_id = ticket.lease.worker_id
        if holder_id not in self._peers:
            self._peers[holder_id] = self._spawn(self._connect(holder_id, ticket.address))
        return await asyncio.shield(self._peers[holder_id])

    async def pull(
        self, ticket: Ticket, skip_blocks: int, into: Sequence[int], on_settled: Callable[[], None]
    ) -> Pulled:
        """Copy the ticket's blocks after the first `skip_blocks`, and end its lease.

        On TransferError the contents of `into` are worthless, and the copy may still be running.
        Whatever happens, `on_settled` is called once, when nothing can write to `into` any more.
        """
        task = self._spawn(self._pull(ticket, skip_blocks, into))
        task.add_done_callback(lambda _: on_settled())
        await asyncio.wait([task], timeout=self.settings.timeout_s)
        if not task.done():
            raise TransferError(f"no end after {self.settings.timeout_s:g} s")
        return task.result()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._nixl:
            nixl, self._nixl = self._nixl, None
            await nixl.close()

    async def _open_nixl(self, memory: BlockMemory) -> None:
        nixl = NixlTransport(self._worker_id, memory)
        try:
            self.service.nixl_region = await nixl.open()
            self._nixl = nixl
        except TransferError as error:
            await nixl.close()
            if self.settings.transport == "nixl":
                raise SetupError(
                    f"transfer.transport is nixl, but it is unusable: {error}"
                ) from None
            log.warning("KV will move over gRPC, which is far slower than NIXL: %s", error)

    async def _pull(self, ticket: Ticket, skip_blocks: int, into: Sequence[int]) -> Pulled:
        memory = self.service.memory
        assert memory is not None
        if len(ticket.blocks) - skip_blocks != len(into):
            raise TransferError("the ticket's blocks do not cover its tokens")
        peer = await self.pair(ticket)
        pulled = Pulled(peer.transport, await peer.read(ticket, skip_blocks, memory, into))
        if not await peer.release(ticket.lease):
            raise TransferError("the lease ended before the read did")
        self.meter.record(pulled.transport, len(into) * memory.block_bytes, pulled.copy_s)
        return pulled

    async def _connect(self, worker_id: str, address: str) -> Peer:
        peer = Peer(worker_id, address, self._secret, self.settings, self._nixl)
        try:
            await peer.pair(self.service.layout)
        except BaseException:
            await self._forget(peer)
            raise
        self._spawn(self._watch(peer))
        return peer

    async def _watch(self, peer: Peer) -> None:
        # Our mapping of a dead peer's GPU memory would keep it from that peer's successor.
        try:
            await peer.wait_until_gone()
        finally:
            await self._forget(peer)

    async def _forget(self, peer: Peer) -> None:
        del self._peers[peer.worker_id]
        await peer.close()

    async def _expire_leases(self) -> None:
        while True:  # noqa: ASYNC110 (sleeps until the next deadline)
            await asyncio.sleep(self.leases.expire())

    def _spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, TransferError):
            log.error("KV transfer task failed", exc_info=error)
