"""The shapes in which attention is launched."""

from dataclasses import dataclass
from typing import Self

import torch
import triton

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.packer import Packer
from worker.engines.paged.shared_prefixes import PrefixSharing

# The least size of a matrix instruction's operands.
LEAST_TILE = 16


@dataclass(frozen=True)
class Tiling:
    """The defaults were measured on an H100, with bfloat16 heads of 128."""

    prefill_rows: int = 128
    prefill_keys: int = 128
    prefill_warps: int = 8
    prefill_stages: int = 3
    decode_keys: int = 64
    decode_warps: int = 4
    decode_stages: int = 3
    decode_programs_per_sm: int = 2
    # For KV in FP8, which is slow to widen: a chunk's own rows have been widened already.
    prefill_reads_own_rows: bool = False
    # Over a shared prefix. A row has a query for each of the heads that share a KV head.
    prefix_queries: int = 128
    prefix_keys: int = 128
    prefix_warps: int = 8
    prefix_stages: int = 5
    prefix_programs_per_sm: int = 1
    # The most that a thread may use. With 128, two programs of 8 warps share a multiprocessor.
    prefill_registers: int | None = None

    @classmethod
    def choose(
        cls, head_dim: int, dtype: torch.dtype, kv_dtype: torch.dtype, shared_memory_bytes: int
    ) -> Self:
        """Wider values, wider heads and smaller GPUs get tiles that need less shared memory."""
        if dtype.itemsize > 2 or head_dim > 128:
            return cls(
                *(32, 16, 4, 2),
                decode_keys=16,
                prefix_queries=32,
                prefix_keys=16,
                prefix_warps=4,
                prefix_stages=2,
            )
        if shared_memory_bytes < 200 * 1024:
            return cls(
                64,
                64,
                prefill_warps=4,
                prefix_queries=64,
                prefix_keys=64,
                prefix_warps=4,
                prefix_stages=3,
            )
        if kv_dtype.itemsize > 1:
            return cls()
        # Widening takes many instructions, so in decode each warp has a program to itself.
        return cls(
            prefill_keys=64,
            prefill_stages=2,
            prefill_registers=128,
            decode_keys=32,
            decode_warps=1,
            decode_stages=5,
            decode_programs_per_sm=8,
            prefill_reads_own_rows=True,
        )

    def packer(self, model: Architecture, block_tokens: int, multiprocessors: int) -> Packer:
        group = model.heads // model.kv_heads
        programs = multiprocessors * self.decode_programs_per_sm
        return Packer(
            block_tokens=block_tokens,
            tile_rows=self.prefill_rows,
            part_rows=decode_queries(group) // group,
            target_parts=max(1, programs // model.kv_heads),
            prefix_rows=max(1, self.prefix_queries // group),
            target_prefix_parts=multiprocessors * self.prefix_programs_per_sm / model.kv_heads,
            sharing=PrefixSharing(block_tokens) if model.can_share_prefixes else None,
        )


def decode_queries(group: int) -> int:
    """The heads that share a KV head seldom fill a tile. A stream's drafts take the rest free."""
    return max(LEAST_TILE, int(triton.next_power_of_2(group)))
