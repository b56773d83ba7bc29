"""The reader's side of a transfer: one other worker, and the way to its blocks."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import grpc

from kvtransfer.errors import TransferError
from kvtransfer.memory import BlockMemory
from kvtransfer.nixl_transport import NixlTransport, RemoteMemory
from kvtransfer.releases import ReleaseStreams
from kvtransfer.settings import TransferSettings
from protocol import transfer_pb2 as pb
from protocol.logs import log
from protocol.rpc import Access
from protocol.transfer_pb2_grpc import TransferStub
from protocol.worker_pb2 import KvLayout

# A worker's event loop is never busy for this long, whatever its engine does.
ANSWER_S = 3.0


class Peer(Protocol):
    """Every method raises TransferError, and nothing else, when the peer fails it."""

    worker_id: str

    @property
    def transport(self) -> str: ...

    async def pair(self, layout: KvLayout, nixl: NixlTransport | None) -> None: ...

    async def lend(self, request: pb.LendRequest) -> pb.Ticket: ...

    async def read(
        self, ticket: pb.Ticket, skip_blocks: int, memory: BlockMemory, into: Sequence[int]
    ) -> float:
        """Copy the ticket's blocks after the first `skip_blocks`. Returns the seconds it took."""

    async def release(self, lease: pb.LeaseName) -> bool:
        """End the lease. True if it held until now."""

    async def renew(self, lease: pb.LeaseName) -> None: ...

    async def adopt(self, request: pb.AdoptRequest, timeout_s: float) -> pb.AdoptReply:
        """Ask it to fetch a prefix from this worker. This alone needs no pairing."""

    async def wait_until_gone(self) -> None: ...

    async def close(self) -> None: ...


class GrpcPeer:
    def __init__(
        self, access: Access, settings: TransferSettings, worker_id: str, address: str
    ) -> None:
        self.worker_id = worker_id
        self._settings = settings
        self._metadata = access.metadata
        self._channel = access.open_channel(address)
        self._stub = TransferStub(self._channel)
        self._releases = ReleaseStreams(lambda: self._stub.Release(metadata=self._metadata))
        self._nixl: NixlTransport | None = None
        self._remote: RemoteMemory | None = None

    @property
    def transport(self) -> str:
        return "nixl" if self._remote else "grpc"

    async def pair(self, layout: KvLayout, nixl: NixlTransport | None) -> None:
        request = pb.PairRequest(worker_id=self.worker_id, layout=layout)
        reply = await self._ask(self._stub.Pair, request)
        if nixl is None or not reply.HasField("nixl"):
            return
        try:
            self._nixl, self._remote = nixl, await nixl.connect(reply.nixl)
        except TransferError as error:
            if self._settings.transport == "nixl":
                raise
            log.warning("KV from worker %s will come over gRPC: %s", self.worker_id, error)

    async def lend(self, request: pb.LendRequest) -> pb.Ticket:
        ticket: pb.Ticket = await self._ask(self._stub.Lend, request)
        return ticket

    async def read(
        self, ticket: pb.Ticket, skip_blocks: int, memory: BlockMemory, into: Sequence[int]
    ) -> float:
        if self._nixl and self._remote:
            return await self._nixl.read(self._remote, ticket.blocks[skip_blocks:], into)
        started_s = time.perf_counter()
        request = pb.ReadRequest(lease=ticket.lease, skip_blocks=skip_blocks)
        with _as_transfer_error():
            call = self._stub.Read(
                request, metadata=self._metadata, timeout=self._settings.timeout_s
            )
            for block in into:
                piece = await call.read()
                data = piece.data if isinstance(piece, pb.BlockBytes) else b""
                if len(data) != memory.block_bytes:
                    call.cancel()
                    raise TransferError(
                        "the other worker sent fewer KV blocks than its ticket lists"
                    )
                await asyncio.to_thread(memory.write, block, data)
        return time.perf_counter() - started_s

    async def release(self, lease: pb.LeaseName) -> bool:
        with _as_transfer_error():
            async with asyncio.timeout(ANSWER_S):
                return await self._releases.release(lease)

    async def renew(self, lease: pb.LeaseName) -> None:
        await self._ask(self._stub.Renew, lease)

    async def adopt(self, request: pb.AdoptRequest, timeout_s: float) -> pb.AdoptReply:
        reply: pb.AdoptReply = await self._ask(self._stub.Adopt, request, timeout_s)
        return reply

    async def wait_until_gone(self) -> None:
        await self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)

    async def close(self) -> None:
        self._releases.close()
        # With a grace period, calls under way end with their own error and are not cancelled.
        await self._channel.close(grace=self._settings.timeout_s)
        if self._nixl and self._remote:
            remote, self._remote = self._remote, None
            # NIXL drops a dead peer's metadata by itself, and then objects to being asked.
            with suppress(TransferError):
                await self._nixl.disconnect(remote)

    async def _ask(self, method: Any, request: Any, timeout_s: float = ANSWER_S) -> Any:
        with _as_transfer_error():
            return await method(request, metadata=self._metadata, timeout=timeout_s)


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise TransferError(error.details() or error.code().name) from None
    except TimeoutError:
        raise TransferError("the other worker did not answer") from None
    except (grpc.aio.UsageError, asyncio.InvalidStateError):
        raise TransferError("the peer is gone") from None
