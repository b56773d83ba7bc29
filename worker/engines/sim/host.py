"""A simulated worker's host tier: as large and as slow as a real one."""

import asyncio
import math
from collections.abc import Sequence
from typing import Self

from worker.engines.sim.model import SimMemory
from worker.engines.sim.sizes import token_bytes
from worker.settings import EngineSpec


class SimHostMemory:
    """With no `device`, a copy takes its simulated time but moves no data."""

    def __init__(self, total_blocks: int, block_s: float, device: SimMemory | None) -> None:
        self.total_blocks = total_blocks
        self._block_s = block_s
        self._device = device
        self._host = SimMemory(total_blocks if device else 0)
        # Copies in one direction share the link.
        self._restoring = asyncio.Lock()

    @classmethod
    def of(cls, spec: EngineSpec, device: SimMemory | None) -> Self | None:
        gpus = math.ceil(spec.profile.gpus_per_worker) if spec.profile else spec.pool.parallel_gpus
        block_bytes = token_bytes(spec) * spec.block_tokens
        blocks = gpus * spec.pool.host_kv_bytes // block_bytes
        block_s = block_bytes / (gpus * spec.sim.host_gb_per_s * 1e9)
        return cls(blocks, block_s, device) if blocks else None

    async def save(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        await asyncio.sleep(len(blocks) * self._block_s)
        if self._device:
            self._host.sums[list(host_blocks)] = self._device.sums[list(blocks)]

    async def restore(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        async with self._restoring:
            await asyncio.sleep(len(blocks) * self._block_s)
        if self._device:
            self._device.sums[list(blocks)] = self._host.sums[list(host_blocks)]
