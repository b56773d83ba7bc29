"""The holder's side of a transfer: the gRPC service that readers call."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from kvtransfer.leases import LeaseTable
from kvtransfer.memory import BlockMemory
from protocol import transfer_pb2 as pb
from protocol.layout import layout_mismatch
from protocol.worker_pb2 import KvLayout

Lend = Callable[[pb.LendRequest], Awaitable[pb.Ticket]]
Adopt = Callable[[pb.AdoptRequest], Awaitable[pb.AdoptReply]]


class TransferService:
    def __init__(self, worker_id: str, leases: LeaseTable) -> None:
        self._worker_id = worker_id
        self._leases = leases
        # Known once the engine has loaded, which is before any ticket exists.
        self.layout = KvLayout()
        self.memory: BlockMemory | None = None
        self.nixl_region: pb.NixlRegion | None = None
        self.lend: Lend | None = None
        # None while this worker takes no prefixes from those that stop.
        self.adopt: Adopt | None = None
        # Takes the order's id just before a reader, and not a router or the clock, ends its lease.
        self.on_reader_release: Callable[[int], None] | None = None

    async def Pair(self, request: pb.PairRequest, context: Any) -> pb.PairReply:
        if request.worker_id != self._worker_id:
            await context.abort(
                grpc.StatusCode.NOT_FOUND,
                "the worker that held the KV is gone, and another worker now has its address",
            )
        if mismatch := layout_mismatch(request.layout, self.layout):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"cannot pair: {mismatch}")
        return pb.PairReply(nixl=self.nixl_region)

    async def Lend(self, request: pb.LendRequest, _context: Any) -> pb.Ticket:
        if self.lend is None or request.lease.worker_id != self._worker_id:
            return pb.Ticket()
        return await self.lend(request)

    async def Adopt(self, request: pb.AdoptRequest, _context: Any) -> pb.AdoptReply:
        if self.adopt is None or layout_mismatch(request.layout, self.layout):
            return pb.AdoptReply()
        return await self.adopt(request)

    async def Read(self, request: pb.ReadRequest, context: Any) -> None:
        ours = request.lease.worker_id == self._worker_id
        lease = self._leases.get(request.lease.order_id) if ours else None
        if lease is None or self.memory is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the lease has ended")
            return
        for block in lease.blocks[request.skip_blocks :]:
            await context.write(
                pb.BlockBytes(data=await asyncio.to_thread(self.memory.read, block))
            )

    async def Release(self, _requests: object, context: Any) -> None:
        while isinstance(lease := await context.read(), pb.LeaseName):
            await context.write(await self.release(lease))

    async def release(self, lease: pb.LeaseName) -> pb.LeaseState:
        ours = lease.worker_id == self._worker_id
        if ours and self.on_reader_release is not None:
            self.on_reader_release(lease.order_id)
        return pb.LeaseState(held=ours and self._leases.release(lease.order_id))

    async def Renew(self, request: pb.LeaseName, _context: Any) -> pb.LeaseState:
        ours = request.worker_id == self._worker_id
        return pb.LeaseState(held=ours and self._leases.renew(request.order_id))
