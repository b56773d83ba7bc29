"""A reader maps a peer's GPU memory while that peer lives, and no longer."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest

from cluster.hardware import local_gpus
from kvtransfer.nixl_transport import NixlTransport
from protocol.transfer_pb2 import NixlRegion
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not local_gpus(), reason="needs a GPU")]

SPAWN = multiprocessing.get_context("spawn")
BLOCK_BYTES = 4 << 20
POOL_BYTES = 2 << 30
BLOCKS = range(16)


async def open_pool(name, value):
    import torch

    from worker.engines.builtin.cuda.allocation import allocate_shareable

    pool = allocate_shareable(POOL_BYTES).fill_(value)
    torch.cuda.synchronize()
    memory = SimpleNamespace(
        address=pool.data_ptr(),
        block_bytes=BLOCK_BYTES,
        total_blocks=POOL_BYTES // BLOCK_BYTES,
        gpu_index=0,
    )
    transport = NixlTransport(name, memory, "UCX")
    return pool, transport, await transport.open()


def hold(value, parent):
    _pool, _transport, region = asyncio.run(open_pool(f"holder-{value}", value))
    parent.send(region.SerializeToString())
    parent.poll(None)


async def read_from_two_holders_in_turn():
    import torch

    pool, transport, _ = await open_pool("reader", 0)
    # UCX treats the first peer on a GPU differently from later ones.
    for value in (1, 2):
        least_free_bytes = torch.cuda.mem_get_info()[0] - POOL_BYTES // 2
        ours, theirs = SPAWN.Pipe()
        holder = SPAWN.Process(target=hold, args=(value, theirs))
        holder.start()
        theirs.close()
        try:
            remote = await transport.connect(NixlRegion.FromString(ours.recv()))
            for _ in range(2):
                await transport.read(remote, BLOCKS, BLOCKS)
            assert (pool[: len(BLOCKS) * BLOCK_BYTES] == value).all()
            # A step of a few seconds. A read that unmapped the pool would have to wait for it.
            torch.cuda._sleep(5_000_000_000)
            await transport.read(remote, BLOCKS, BLOCKS)
            assert not torch.cuda.current_stream().query(), "the read waited for the running step"
        finally:
            holder.kill()
        await transport.disconnect(remote)
        await eventually(lambda least=least_free_bytes: torch.cuda.mem_get_info()[0] > least)
    await transport.close()


def read():
    asyncio.run(read_from_two_holders_in_turn())


def test_reads_do_not_wait_for_a_step_and_a_dead_peers_pool_is_freed(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    # UCX reads its settings once in a process, and another test may have started it here.
    with ProcessPoolExecutor(1, SPAWN) as reader:
        reader.submit(read).result()
