"""A model small enough to follow by hand, whose tokens depend on every block of their context."""

import struct
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from worker.engines.paged.runner import Chunk

_MODULUS = 1 << 64


class SimMemory:
    """A block is one number: the sum of (token + 1) * (position + 1) over its tokens."""

    block_bytes = 8
    gpu_index = None

    def __init__(self, total_blocks: int) -> None:
        self.total_blocks = total_blocks
        self.sums = np.zeros(total_blocks, dtype=np.uint64)
        self.address = self.sums.ctypes.data

    def read(self, block: int) -> bytes:
        return self.sums[block : block + 1].tobytes()

    def write(self, block: int, data: bytes) -> None:
        self.sums[block] = np.frombuffer(data, dtype=np.uint64)[0]


class SimModel:
    def __init__(self, total_blocks: int, block_tokens: int, words: Sequence[int]) -> None:
        self.memory = SimMemory(total_blocks)
        self._block_tokens = block_tokens
        self._words = words

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        for chunk in chunks:
            self._write(chunk)
        return [self._draw(chunk) for chunk in chunks if chunk.sampling is not None]

    def _write(self, chunk: Chunk) -> None:
        sums = self.memory.sums
        position, end = chunk.start, chunk.start + len(chunk.tokens)
        while position < end:
            index, slot = divmod(position, self._block_tokens)
            block = chunk.blocks[index]
            offset = position - chunk.start
            tokens = chunk.tokens[offset : offset + self._block_tokens - slot]
            total = sum((token + 1) * place for place, token in enumerate(tokens, position + 1))
            sums[block] = (total + (int(sums[block]) if slot else 0)) % _MODULUS
            position += len(tokens)

    def _draw(self, chunk: Chunk) -> int:
        assert chunk.sampling is not None
        length = chunk.start + len(chunk.tokens)
        context = self.memory.sums[chunk.blocks[: (length - 1) // self._block_tokens + 1]]
        seed = chunk.sampling.seed if chunk.sampling.temperature else 0
        digest = xxh3_64_intdigest(context.tobytes() + struct.pack("<QQ", length, seed))
        words = self._words
        if chunk.banned_tokens:
            words = [word for word in words if word not in chunk.banned_tokens] or words
        return words[digest % len(words)]
