"""All that an engine needs to offer its KV to other workers and to fetch theirs."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from kvtransfer.errors import TransferError
from kvtransfer.leases import LeaseTable
from kvtransfer.memory import BlockMemory
from kvtransfer.meter import SLOW_GPU_GB_PER_S, SLOW_HOST_GB_PER_S, TransferMeter
from kvtransfer.nixl_transport import NixlTransport
from kvtransfer.peer import Peer
from kvtransfer.service import Lend, TransferService
from kvtransfer.settings import TransferSettings
from protocol.errors import SetupError
from protocol.logs import log
from protocol.transfer_pb2 import LeaseName, LendRequest, Ticket
from protocol.worker_pb2 import KvLayout, KvSource

T = TypeVar("T")

# A copy that has taken this long may be waiting on a holder or a link that has gone.
_RENEW_AFTER_S = 1.0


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
        self,
        worker_id: str,
        address: str,
        settings: TransferSettings,
        open_peer: Callable[[str, str], Peer],
        rng: random.Random,
    ) -> None:
        """`open_peer` takes another worker's id and address."""
        self._clock = asyncio.get_running_loop().time
        self.settings = settings
        self.leases = LeaseTable(self._clock, settings.lease_s)
        self.service = TransferService(worker_id, self.leases)
        self.meter = TransferMeter(self._clock, SLOW_GPU_GB_PER_S)
        self._worker_id = worker_id
        self._address = address
        self._open_peer = open_peer
        self._rng = rng
        self._nixl: NixlTransport | None = None
        self._peers: dict[str, asyncio.Task[Peer]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def host(self) -> str:
        """The IP address at which other workers reach this one."""
        return self._address.rpartition(":")[0].strip("[]")

    @property
    def kv_source(self) -> KvSource:
        """This worker, for another to fetch from."""
        return KvSource(worker_id=self._worker_id, address=self._address)

    def reach(self, address: str) -> Peer:
        """Whichever worker listens there, unpaired. The caller closes it."""
        return self._open_peer("", address)

    async def open(
        self, layout: KvLayout, memory: BlockMemory | None, lend: Lend | None = None
    ) -> None:
        """`memory` is None for an engine that moves the bytes itself."""
        self.service.lend = lend
        self.service.layout = layout
        self.service.memory = memory
        self._spawn(self._expire_leases())
        if memory is None:
            return
        if memory.gpu_index is None:
            self.meter = TransferMeter(self._clock, SLOW_HOST_GB_PER_S)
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
        """Returns the worker that issued the ticket, after checking its KV layout. Raises
        TransferError."""
        return await self._peer(ticket.lease.worker_id, ticket.address)

    async def borrow(self, kv_source: KvSource, keys: Sequence[int], skip_blocks: int) -> Ticket:
        """Asks another worker for a ticket to as much of a prefix as it has cached. Raises
        TransferError."""
        peer = await self._peer(kv_source.worker_id, kv_source.address)
        lease = LeaseName(worker_id=kv_source.worker_id, order_id=self._rng.getrandbits(64))
        return await peer.lend(
            LendRequest(
                lease=lease, keys=keys, skip_blocks=skip_blocks, wait=kv_source.is_computing
            )
        )

    async def give_back(self, ticket: Ticket) -> None:
        """Ends a lease without reading its KV. If the holder is unreachable, the lease expires."""
        with suppress(TransferError):
            await (await self.pair(ticket)).release(ticket.lease)

    async def pull(
        self, ticket: Ticket, skip_blocks: int, into: Sequence[int], on_settled: Callable[[], None]
    ) -> Pulled:
        """Copy the ticket's blocks after the first `skip_blocks`, and end its lease.

        On TransferError the contents of `into` are worthless, and the copy may still be running.
        Whatever happens, `on_settled` is called once, when nothing can write to `into` any more.
        """
        task = self._spawn(self._pull(ticket, skip_blocks, into))
        task.add_done_callback(lambda _: on_settled())
        deadline_s = self._clock() + self.settings.timeout_s
        while (left_s := deadline_s - self._clock()) > 0:
            await asyncio.wait([task], timeout=min(left_s, _RENEW_AFTER_S))
            if not task.done() and left_s > _RENEW_AFTER_S:
                renewal = self._spawn(self._renew(ticket))
                await asyncio.wait([task, renewal], return_when=asyncio.FIRST_COMPLETED)
                if not task.done():
                    renewal.result()
            if task.done():
                return task.result()
        raise TransferError(f"the transfer timed out after {self.settings.timeout_s:g} s")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._nixl:
            nixl, self._nixl = self._nixl, None
            await nixl.close()

    async def _open_nixl(self, memory: BlockMemory) -> None:
        nixl = NixlTransport(self._worker_id, memory, self.settings.backend)
        try:
            self.service.nixl_region = await nixl.open()
            self._nixl = nixl
        except TransferError as error:
            await nixl.close()
            if setting := self.settings.nixl_required_by:
                raise SetupError(f"{setting}, but it is unusable: {error}") from None
            log.warning("KV will move over gRPC, which is far slower than NIXL: %s", error)

    async def _pull(self, ticket: Ticket, skip_blocks: int, into: Sequence[int]) -> Pulled:
        memory = self.service.memory
        assert memory is not None
        if len(ticket.blocks) - skip_blocks != len(into):
            raise TransferError("the ticket's blocks do not cover its tokens")
        peer = await self.pair(ticket)
        pulled = Pulled(peer.transport, await peer.read(ticket, skip_blocks, memory, into))
        if not await peer.release(ticket.lease):
            raise TransferError(
                "the lease ended before the transfer finished, so the KV may have been overwritten"
            )
        self.meter.record(pulled.transport, len(into) * memory.block_bytes, pulled.copy_s)
        return pulled

    async def _renew(self, ticket: Ticket) -> None:
        await (await self.pair(ticket)).renew(ticket.lease)

    async def _peer(self, worker_id: str, address: str) -> Peer:
        if worker_id not in self._peers:
            self._peers[worker_id] = self._spawn(self._connect(worker_id, address))
        return await asyncio.shield(self._peers[worker_id])

    async def _connect(self, worker_id: str, address: str) -> Peer:
        peer = self._open_peer(worker_id, address)
        try:
            await peer.pair(self.service.layout, self._nixl)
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
