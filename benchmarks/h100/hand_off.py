"""The hand-off of a finished 4,096-token prompt between two worker processes on one GPU.

It is the decode worker's own count, from taking the order to being ready to decode: the NIXL read
of all 512 MiB, and the call that confirms and ends the lease.
"""

import asyncio
import dataclasses
import multiprocessing
import statistics
from multiprocessing.connection import Connection
from types import SimpleNamespace

from benchmarks.llama_8b import engine_spec, random_prompt
from kvtransfer.settings import TransferSettings
from tests.support.workers import WorkerClient, hand_off, start_worker
from worker.server import WorkerSpec
from worker.settings import EngineSpec, PoolSettings

PROMPT_TOKENS = 4096
HAND_OFFS = 20


def serve(spec: EngineSpec, parent: Connection) -> None:
    async def until_parent_closes() -> None:
        transfer = TransferSettings(transport="nixl")
        server = await start_worker(WorkerSpec(spec.pool.role, spec, transfer))
        parent.send(server.address)
        await asyncio.to_thread(parent.poll, None)
        await server.close()

    asyncio.run(until_parent_closes())


async def hand_offs(addresses: list[str]) -> dict:
    clients = [WorkerClient(SimpleNamespace(address=each)) for each in addresses]
    starts = []
    # The first pays for pairing.
    for _ in range(1 + HAND_OFFS):
        _, rest = await hand_off(*clients, random_prompt(PROMPT_TOKENS), max_tokens=2)
        starts += rest.starts
    for client in clients:
        await client.close()
    if any(each.transferred_tokens != PROMPT_TOKENS for each in starts):
        raise RuntimeError("a prompt was not handed off whole")
    total_ms = statistics.median(each.queue_ms + each.transfer_ms for each in starts[1:])
    copy_ms = statistics.median(each.copy_ms for each in starts[1:])
    return {"handoff_ms": round(total_ms, 2), "handoff_copy_ms": round(copy_ms, 2)}


def measure() -> dict:
    context, pipes = multiprocessing.get_context("spawn"), []
    with engine_spec(8, gpus=0.45) as spec:
        for role in ("prefill", "decode"):
            ours, theirs = context.Pipe()
            own_spec = dataclasses.replace(spec, pool=PoolSettings(role=role))
            context.Process(target=serve, args=(own_spec, theirs)).start()
            theirs.close()
            pipes.append(ours)
        try:
            return asyncio.run(hand_offs([each.recv() for each in pipes]))
        finally:
            for pipe in pipes:
                pipe.close()
