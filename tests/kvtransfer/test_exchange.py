"""Two exchanges over real gRPC and real NIXL, moving host memory."""

import asyncio
import random
import sys
from ctypes.util import find_library
from functools import partial

import numpy as np
import pytest

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange, parse_ticket
from kvtransfer.memory import merge_runs
from kvtransfer.peer import GrpcPeer
from kvtransfer.service import TransferService
from kvtransfer.settings import TransferSettings
from protocol.errors import SetupError
from protocol.transfer_pb2 import LeaseName
from protocol.transfer_pb2_grpc import add_TransferServicer_to_server
from protocol.worker_pb2 import KvLayout
from tests.support.waiting import eventually
from tests.support.workers import ACCESS

TRANSPORTS = ["nixl", "grpc"]


class HostMemory:
    block_bytes = 1 << 16
    total_blocks = 16
    gpu_index = None

    def __init__(self, seed):
        shape = (self.total_blocks, self.block_bytes)
        self.blocks = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
        self.address = self.blocks.ctypes.data

    def read(self, block):
        return self.blocks[block].tobytes()

    def write(self, block, data):
        self.blocks[block] = np.frombuffer(data, np.uint8)


class Side:
    def __init__(self, number, settings):
        self.server, address = ACCESS.create_server("127.0.0.1")
        open_peer = partial(GrpcPeer, ACCESS, settings)
        self.exchange = Exchange(f"worker-{number}", address, settings, open_peer, random.Random())
        self.memory = HostMemory(number)
        self.events = []
        add_TransferServicer_to_server(self.exchange.service, self.server)

    def offer(self, blocks):
        ticket = self.exchange.offer(1, 10, lambda: self.events.append("ended"), blocks=blocks)
        return parse_ticket(ticket)

    async def pull(self, ticket, into, skip_blocks=0):
        return await self.exchange.pull(
            ticket, skip_blocks, into, lambda: self.events.append("settled")
        )


@pytest.fixture
async def open_side():
    sides = []

    async def start(transport="auto", layout=None, **settings):
        side = Side(len(sides), TransferSettings(transport=transport, **settings))
        sides.append(side)
        await side.server.start()
        await side.exchange.open(KvLayout(**layout or {}), side.memory)
        return side

    yield start
    for side in sides:
        await side.server.stop(None)
        await side.exchange.close()


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_only_the_blocks_that_the_reader_lacks_move(open_side, transport):
    holder, reader = await open_side(transport), await open_side(transport)
    expected = reader.memory.blocks.copy()
    expected[[4, 5, 0, 15]] = holder.memory.blocks[[7, 8, 2, 11]]
    pulled = await reader.pull(holder.offer([3, 7, 8, 2, 11]), [4, 5, 0, 15], skip_blocks=1)
    assert pulled.transport == transport
    assert np.array_equal(reader.memory.blocks, expected)
    assert (holder.events, reader.events) == (["ended"], ["settled"])
    assert reader.exchange.meter.totals[transport].bytes == 4 * HostMemory.block_bytes


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_read_that_outlives_its_lease_is_refused(open_side, transport, monkeypatch):
    holder, reader = await open_side(transport), await open_side(transport)
    read = GrpcPeer.read

    async def read_then_lapse(*arguments):
        seconds = await read(*arguments)
        holder.exchange.leases.release(1)
        return seconds

    monkeypatch.setattr(GrpcPeer, "read", read_then_lapse)
    with pytest.raises(TransferError, match="lease ended"):
        await reader.pull(holder.offer([1]), [2])


async def test_a_copy_that_times_out_keeps_its_blocks_until_it_stops(open_side, monkeypatch):
    holder, reader = await open_side(), await open_side(timeout_s=0.5)
    ticket = holder.offer([1])
    await reader.exchange.pair(ticket)
    unstuck = asyncio.Event()

    async def stuck_read(*_):
        await unstuck.wait()
        return 1.0

    monkeypatch.setattr(GrpcPeer, "read", stuck_read)
    with pytest.raises(TransferError, match="timed out after"):
        await reader.pull(ticket, [2])
    assert reader.events == []
    unstuck.set()
    await eventually(lambda: reader.events == ["settled"])


async def test_releases_at_once_each_get_their_own_answer(open_side):
    holder, reader = await open_side(), await open_side()
    peer = await reader.exchange.pair(holder.offer([1]))
    for order_id in range(3, 30, 3):
        holder.exchange.offer(order_id, 10, lambda: None)
    leases = [LeaseName(worker_id=peer.worker_id, order_id=each) for each in range(2, 30)]
    answers = await asyncio.gather(*map(peer.release, leases))
    assert answers == [each.order_id % 3 == 0 for each in leases]


async def test_a_late_answer_is_not_taken_for_the_next_releases(open_side, monkeypatch):
    holder, reader = await open_side(), await open_side()
    peer = await reader.exchange.pair(ticket := holder.offer([1]))
    release, thawed = holder.exchange.service.release, asyncio.Event()

    async def release_when_thawed(lease):
        await thawed.wait()
        return await release(lease)

    monkeypatch.setattr(holder.exchange.service, "release", release_when_thawed)
    with monkeypatch.context() as patch:
        patch.setattr("kvtransfer.peer.ANSWER_S", 0.1)
        with pytest.raises(TransferError, match="did not answer"):
            await peer.release(ticket.lease)
    thawed.set()
    assert not await peer.release(LeaseName(worker_id=peer.worker_id, order_id=2))


async def hold_back_release(holder, peer, lease, monkeypatch):
    """A release that has reached the holder, and the event that lets it be answered."""
    release, arrived, thawed = holder.exchange.service.release, asyncio.Event(), asyncio.Event()

    async def answer(asked):
        if asked == lease:
            arrived.set()
            await thawed.wait()
        return await release(asked)

    monkeypatch.setattr(holder.exchange.service, "release", answer)
    under_way = asyncio.create_task(peer.release(lease))
    await arrived.wait()
    return under_way, thawed


async def test_a_release_does_not_wait_for_anothers_answer(open_side, monkeypatch):
    holder, reader = await open_side(), await open_side()
    peer = await reader.exchange.pair(ticket := holder.offer([1]))
    first, thawed = await hold_back_release(holder, peer, ticket.lease, monkeypatch)
    assert not await peer.release(LeaseName(worker_id=peer.worker_id, order_id=2))
    thawed.set()
    assert await first


async def test_closing_lets_a_release_under_way_end(open_side, monkeypatch):
    holder, reader = await open_side(), await open_side("grpc", timeout_s=3600)
    peer = await reader.exchange.pair(ticket := holder.offer([1]))
    under_way, thawed = await hold_back_release(holder, peer, ticket.lease, monkeypatch)
    closing = asyncio.create_task(peer.close())
    await asyncio.sleep(0)
    thawed.set()
    assert await under_way
    await asyncio.wait_for(closing, 30)


async def test_a_holder_may_end_the_stream_after_any_answer(open_side, monkeypatch):
    async def answer_once(service, _requests, context):
        await context.write(await service.release(await context.read()))

    monkeypatch.setattr(TransferService, "Release", answer_once)
    holder, reader = await open_side(), await open_side()
    for _ in range(20):
        ticket = holder.offer([1])
        assert await (await reader.exchange.pair(ticket)).release(ticket.lease)


async def test_a_reader_that_has_released_closes_without_waiting_for_its_holder(open_side):
    holder, reader = await open_side(), await open_side(timeout_s=3600)
    await reader.pull(holder.offer([1]), [2])
    await asyncio.wait_for(reader.exchange.close(), 30)


async def test_an_unread_lease_expires_on_an_idle_worker(open_side):
    holder = await open_side(lease_s=0.05)
    holder.offer([1])
    await eventually(lambda: holder.events == ["ended"])


@pytest.mark.parametrize(
    ("layout", "field"),
    [
        ({"revision": "b"}, "revision"),
        ({"kv_dtype": "float16"}, "kv_dtype"),
        ({"block_tokens": 64}, "block_tokens"),
        ({"details": {"weights": "random"}}, "weights"),
    ],
)
async def test_unlike_workers_do_not_pair_and_the_field_is_named(open_side, layout, field):
    holder, reader = await open_side("grpc", layout), await open_side("grpc")
    with pytest.raises(TransferError, match=f"{field} differs"):
        await reader.pull(holder.offer([1]), [2])


async def test_a_new_worker_does_not_answer_for_an_old_one_at_its_address(open_side):
    holder, reader = await open_side("grpc"), await open_side("grpc")
    ticket = holder.offer([1])
    ticket.lease.worker_id = "its predecessor"
    with pytest.raises(TransferError, match="another worker"):
        await reader.pull(ticket, [2])
    assert holder.events == []


async def test_a_peer_that_has_gone_is_forgotten(open_side):
    holder, reader = await open_side(), await open_side()
    ticket = holder.offer([1])
    peer = await reader.exchange.pair(ticket)
    assert peer.transport == "nixl"
    assert await peer.release(ticket.lease)
    await holder.server.stop(None)
    with pytest.raises(TransferError):
        await peer.release(ticket.lease)
    await eventually(lambda: peer.transport != "nixl")
    with pytest.raises(TransferError):
        await reader.exchange.pair(ticket)


async def test_without_nixl_blocks_move_over_grpc_unless_nixl_is_required(
    open_side, monkeypatch, caplog
):
    reader = await open_side()
    monkeypatch.setitem(sys.modules, "nixl", None)
    holder = await open_side()
    assert "far slower than NIXL" in caplog.text
    assert (await reader.pull(holder.offer([1]), [2])).transport == "grpc"
    with pytest.raises(SetupError, match="transport is nixl"):
        await open_side("nixl")


@pytest.mark.skipif(find_library("fabric") is not None, reason="libfabric is installed")
async def test_a_missing_backend_stops_the_worker_and_says_what_it_needs(open_side):
    with pytest.raises(SetupError, match=r"transfer\.backend is LIBFABRIC.* libfabric and hwloc"):
        await open_side(backend="LIBFABRIC")


async def test_workers_of_different_backends_do_not_use_nixl_together(open_side, caplog):
    holder, reader, strict_reader = await open_side(), await open_side(), await open_side("nixl")
    holder.exchange.service.nixl_region.backend = "LIBFABRIC"
    cause = "transfer.backend is UCX on this worker and LIBFABRIC on the other"
    with pytest.raises(TransferError, match=cause):
        await strict_reader.pull(holder.offer([1]), [2])
    holder.exchange.leases.release(1)
    assert (await reader.pull(holder.offer([1]), [2])).transport == "grpc"
    assert cause in caplog.text


async def test_a_holder_that_names_no_backend_is_read_over_ucx(open_side):
    holder, reader = await open_side(), await open_side()
    holder.exchange.service.nixl_region.ClearField("backend")
    assert (await reader.pull(holder.offer([1]), [2])).transport == "nixl"


def test_a_backend_is_refused_where_nixl_is_turned_off():
    with pytest.raises(ValueError, match="transport grpc does not use NIXL"):
        TransferSettings(transport="grpc", backend="LIBFABRIC")


def test_neighbouring_blocks_merge_into_one_piece():
    runs = merge_runs(source=[5, 3, 4, 9, 10], into=[2, 0, 1, 3, 7])
    assert runs.tolist() == [[3, 0, 3], [9, 3, 1], [10, 7, 1]]
