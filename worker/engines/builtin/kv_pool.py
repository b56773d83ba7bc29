"""The KV cache's memory: one block-major allocation."""

import math

import torch
from torch import Tensor

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.allocation import allocate_shareable


class KvPool:
    """A `BlockMemory`. It starts uninitialised, so host pages cost nothing until they are used."""

    def __init__(
        self,
        model: Architecture,
        blocks: int,
        block_tokens: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        block_shape = (model.layers, 2, model.kv_heads, block_tokens, model.head_dim)
        self.block_tokens = block_tokens
        self.is_fp8 = dtype.itemsize == 1
        self.total_blocks = blocks
        self.block_bytes = math.prod(block_shape) * dtype.itemsize
        on_gpu = device.type == "cuda"
        size = blocks * self.block_bytes
        raw = allocate_shareable(size) if on_gpu else torch.empty(size, dtype=torch.uint8)
        self.address = raw.data_ptr()
        self.gpu_index: int | None = raw.device.index
        # [block, layer, key or value, KV head, slot, head_dim]
        self.values: Tensor = raw.view(dtype).view(blocks, *block_shape)
        self.bytes = raw.view(blocks, self.block_bytes)
        # On a stream of their own, copies do not queue behind the running step.
        self._copy_stream = torch.cuda.Stream(device) if on_gpu else None  # type: ignore[no-untyped-call]

    def read(self, block: int) -> bytes:
        if self._copy_stream is None:
            return self._block(block).numpy().tobytes()
        with torch.cuda.stream(self._copy_stream):
            return self._block(block).cpu().numpy().tobytes()

    def write(self, block: int, data: bytes) -> None:
        if len(data) != self.block_bytes:
            raise ValueError(f"a block is {self.block_bytes} bytes, not {len(data)}")
        if self._copy_stream is None:
            self._block(block).numpy().data[:] = data
            return
        with torch.cuda.stream(self._copy_stream):
            self._block(block).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def _block(self, block: int) -> Tensor:
        if not 0 <= block < self.total_blocks:
            raise IndexError(f"block {block} is outside a pool of {self.total_blocks}")
        return self.bytes[block]
