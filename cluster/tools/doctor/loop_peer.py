"""One end of the NIXL loop: `python -m cluster.tools.doctor.loop_peer hold|read host|gpu BACKEND`.

Each reads the secret from standard input. The holder answers with tickets and serves until its
input ends; the reader is given those tickets, and answers with its speed in GB/s.
"""

import asyncio
import os
import random
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange, parse_ticket
from kvtransfer.peer import GrpcPeer
from kvtransfer.settings import Backend, TransferSettings
from protocol.errors import SetupError
from protocol.rpc import Access
from protocol.transfer_pb2_grpc import add_TransferServicer_to_server
from protocol.worker_pb2 import KvLayout

# Libraries write to standard output too.
ANSWER_PREFIX = "answer: "
_ROUNDS = 4


class _Memory:
    # The size of an 8B model's block of 32 tokens.
    block_bytes = 4 << 20

    def __init__(self, *, on_gpu: bool) -> None:
        # A GPU would copy the smaller amount faster than it can be timed.
        self.total_blocks = 64 if on_gpu else 16
        self.gpu_index = 0 if on_gpu else None
        self.size_bytes = self.total_blocks * self.block_bytes
        # A torch tensor or a numpy array, which agree on all that follows.
        raw: Any = (
            _allocate_on_gpu(self.size_bytes) if on_gpu else np.zeros(self.size_bytes, np.uint8)
        )
        self.address: int = raw.data_ptr() if on_gpu else raw.ctypes.data
        self._blocks = raw.reshape(self.total_blocks, self.block_bytes)

    def fill(self, values: Sequence[int]) -> None:
        for block, value in enumerate(values):
            self._blocks[block] = value
        # Reading the blocks back waits for a GPU to finish writing them.
        assert self.holds(values)

    def holds(self, values: Sequence[int]) -> bool:
        return all((self._blocks[block] == value).all() for block, value in enumerate(values))

    def read(self, block: int) -> bytes:
        raise TransferError("the copy did not use NIXL")

    def write(self, block: int, data: bytes) -> None:
        raise TransferError("the copy did not use NIXL")


def _allocate_on_gpu(size_bytes: int) -> Any:
    import torch

    from worker.engines.builtin.cuda.allocation import allocate_shareable

    if not torch.cuda.is_available():
        raise SetupError(f"torch {torch.__version__} finds no GPU")
    return allocate_shareable(size_bytes)


async def _hold(exchange: Exchange, memory: _Memory) -> None:
    blocks = range(memory.total_blocks)
    memory.fill([block + 1 for block in blocks])
    tickets = [exchange.offer(each, 1, lambda: None, blocks=blocks) for each in range(_ROUNDS)]
    print(ANSWER_PREFIX + " ".join(ticket.hex() for ticket in tickets), flush=True)
    await asyncio.to_thread(sys.stdin.read)


async def _read(exchange: Exchange, memory: _Memory, tickets: list[str]) -> None:
    blocks = range(memory.total_blocks)
    copies_s = []
    for ticket in tickets:
        memory.fill([0] * len(blocks))
        pulled = await exchange.pull(parse_ticket(bytes.fromhex(ticket)), 0, blocks, lambda: None)
        if not memory.holds([block + 1 for block in blocks]):
            raise TransferError("the bytes that arrived are not those that were sent")
        copies_s.append(pulled.copy_s)
    # The first copy pays for connecting.
    print(f"{ANSWER_PREFIX}{memory.size_bytes / min(copies_s) / 1e9}", flush=True)


async def _main(side: str, place: str, backend: Backend) -> None:
    secret, *tickets = sys.stdin.readline().split()
    memory = _Memory(on_gpu=place == "gpu")
    access = Access(secret)
    server, address = access.create_server("127.0.0.1")
    settings = TransferSettings(transport="nixl", backend=backend, timeout_s=15)
    open_peer = partial(GrpcPeer, access, settings)
    name = f"doctor-{side}-{os.getpid()}"
    exchange = Exchange(name, address, settings, open_peer, random.Random())
    add_TransferServicer_to_server(exchange.service, server)
    try:
        await exchange.open(KvLayout(block_bytes=memory.block_bytes), memory)
        await server.start()
        await (_hold(exchange, memory) if side == "hold" else _read(exchange, memory, tickets))
    finally:
        await server.stop(grace=None)
        await exchange.close()


if __name__ == "__main__":
    try:
        asyncio.run(_main(sys.argv[1], sys.argv[2], cast(Backend, sys.argv[3])))
    except (SetupError, TransferError) as error:
        sys.exit(str(error).rpartition("unusable: ")[2])
