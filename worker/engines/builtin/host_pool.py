"""The host tier's memory, and the copies between it and the KV pool."""

import asyncio
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from kvtransfer.memory import merge_runs
from worker.engines.builtin.kv_pool import KvPool

# A step's own small copies share the link, and wait for the piece under way.
_PIECE_BYTES = 8 << 20


class HostPool:
    """A `HostMemory`. Each direction has a thread and a CUDA stream, beside those of the steps."""

    def __init__(self, pool: KvPool, total_blocks: int) -> None:
        self.total_blocks = total_blocks
        self._device = pool.bytes
        self._host = torch.empty(total_blocks, pool.block_bytes, dtype=torch.uint8)
        if self._device.is_cuda:
            _pin(self._host)
        self._saver, self._restorer = _Copier(self._device.device), _Copier(self._device.device)

    async def save(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        await self._saver.copy(self._device, blocks, self._host, host_blocks)

    async def restore(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        await self._restorer.copy(self._host, host_blocks, self._device, blocks)


class _Copier:
    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="host-tier")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    async def copy(
        self, source: Tensor, blocks: Sequence[int], target: Tensor, into: Sequence[int]
    ) -> None:
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._thread, self._copy, source, blocks, target, into)

    def _copy(
        self, source: Tensor, blocks: Sequence[int], target: Tensor, into: Sequence[int]
    ) -> None:
        piece_blocks = max(1, _PIECE_BYTES // source.shape[1])
        for first, first_into, count in merge_runs(blocks, into).tolist():
            run, run_into = source[first : first + count], target[first_into : first_into + count]
            for at in range(0, count, piece_blocks):
                self._copy_piece(run[at : at + piece_blocks], run_into[at : at + piece_blocks])

    def _copy_piece(self, source: Tensor, target: Tensor) -> None:
        if self._stream is None:
            target.copy_(source)
            return
        with torch.cuda.stream(self._stream):
            target.copy_(source)


def _pin(memory: Tensor) -> None:
    """In place, as torch's pinned allocator would round the size up to a power of two."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise MemoryError(f"cannot pin {memory.nbytes} bytes of host memory")
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
