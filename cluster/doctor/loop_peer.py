"""One end of the NIXL loop test: `python -m cluster.doctor.loop_peer hold|read`.

Each reads the secret from standard input. The holder answers with tickets and serves until its
input ends; the reader is given those tickets, and answers with its speed in GB/s.
"""

import asyncio
import os
import random
import sys
from functools import partial

import numpy as np

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange, parse_ticket
from kvtransfer.peer import GrpcPeer
from kvtransfer.settings import TransferSettings
from protocol.errors import SetupError
from protocol.rpc import Access
from protocol.transfer_pb2_grpc import add_TransferServicer_to_server
from protocol.worker_pb2 import KvLayout

# Libraries write to standard output too.
ANSWER_PREFIX = "answer: "
_ROUNDS = 4


class _HostMemory:
    # The size of an 8B model's block of 32 tokens.
    block_bytes = 4 << 20
    total_blocks = 16
    gpu_index = None

    def __init__(self) -> None:
        self.blocks = np.zeros((self.total_blocks, self.block_bytes), dtype=np.uint8)
        self.address: int = self.blocks.ctypes.data

    def read(self, block: int) -> bytes:
        return bytes(self.blocks[block])

    def write(self, block: int, data: bytes) -> None:
        self.blocks[block] = np.frombuffer(data, dtype=np.uint8)


_BLOCKS = range(_HostMemory.total_blocks)
_PATTERN = np.arange(1, len(_BLOCKS) + 1, dtype=np.uint8)[:, None]


async def _hold(exchange: Exchange, memory: _HostMemory) -> None:
    memory.blocks[:] = _PATTERN
    tickets = [exchange.offer(each, 1, lambda: None, blocks=_BLOCKS) for each in range(_ROUNDS)]
    print(ANSWER_PREFIX + " ".join(ticket.hex() for ticket in tickets), flush=True)
    await asyncio.to_thread(sys.stdin.read)


async def _read(exchange: Exchange, memory: _HostMemory, tickets: list[str]) -> None:
    copies_s = []
    for ticket in tickets:
        memory.blocks[:] = 0
        pulled = await exchange.pull(parse_ticket(bytes.fromhex(ticket)), 0, _BLOCKS, lambda: None)
        if not (memory.blocks == _PATTERN).all():
            raise TransferError("the bytes that arrived are not those that were sent")
        copies_s.append(pulled.copy_s)
    # The first copy pays for connecting.
    print(f"{ANSWER_PREFIX}{memory.blocks.nbytes / min(copies_s) / 1e9}", flush=True)


async def _main(side: str, secret: str, tickets: list[str]) -> None:
    access = Access(secret)
    server, address = access.create_server("127.0.0.1")
    settings = TransferSettings(transport="nixl", timeout_s=15)
    open_peer = partial(GrpcPeer, access, settings)
    name = f"doctor-{side}-{os.getpid()}"
    exchange = Exchange(name, address, settings, open_peer, random.Random())
    add_TransferServicer_to_server(exchange.service, server)
    memory = _HostMemory()
    try:
        await exchange.open(KvLayout(block_bytes=memory.block_bytes), memory)
        await server.start()
        await (_hold(exchange, memory) if side == "hold" else _read(exchange, memory, tickets))
    finally:
        await server.stop(grace=None)
        await exchange.close()


if __name__ == "__main__":
    secret, *tickets = sys.stdin.readline().split()
    try:
        asyncio.run(_main(sys.argv[1], secret, tickets))
    except (SetupError, TransferError) as error:
        sys.exit(str(error).rpartition("unusable: ")[2])
