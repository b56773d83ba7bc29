"""Which blocks have a copy in host memory. It does no I/O.

Blocks are copied before they are evicted, so that no allocation ever waits for a copy. Only those
near eviction are, so that the two tiers hold little twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from worker.engines.paged.block_pool import BlockPool


@dataclass(slots=True)
class Save:
    """Blocks to copy, which may be evicted and overwritten meanwhile."""

    blocks: list[int]
    keys: list[int]
    host_blocks: list[int]
    # The device pool's, when the copy began.
    turnover: int


class HostTier:
    def __init__(self, device: BlockPool, total_blocks: int) -> None:
        self.pool = BlockPool(total_blocks)
        self._device = device
        # How far copying keeps ahead of eviction. A larger burst of allocations loses the rest.
        larger_blocks = max(device.total_blocks, total_blocks)
        self._lead_blocks = min(larger_blocks // 8, total_blocks // 2) or min(1, total_blocks)
        self._batch_blocks = -(-self._lead_blocks // 4)
        self._look_at_turnover = 0
        self._is_saving = False

    def match(self, keys: Sequence[int], device_blocks: int) -> list[int]:
        """The host blocks that go on from a prefix's first `device_blocks`."""
        return self.pool.match(islice(keys, device_blocks, None)) if self._lead_blocks else []

    def claim(self, keys: Sequence[int], device_blocks: int) -> list[int]:
        """`match`, with a reference to release. Copies of the blocks in use are given up."""
        if not self.pool.cached_blocks:
            return []
        self.pool.forget(keys[:device_blocks])
        self.pool.retain(blocks := self.match(keys, device_blocks))
        return blocks

    def take_save(self) -> Save | None:
        """The blocks to copy to the host now. Pass the result to `saved` before calling again."""
        device, host = self._device, self.pool
        if self._is_saving or not self._lead_blocks or device.turnover < self._look_at_turnover:
            return None
        unsaved = (pair for pair in device.doomed(self._lead_blocks) if not host.holds(pair[1]))
        batch = dict(islice(unsaved, min(self._batch_blocks, host.free_blocks)))
        if len(batch) < self._batch_blocks:
            # Looking costs a walk of the lead. It must come before those that are safe have gone.
            patience_blocks = min(self._lead_blocks, device.free_blocks) // 8
            self._look_at_turnover = device.turnover + max(1, patience_blocks)
        if not batch:
            return None
        self._is_saving = True
        # Neighbours stay neighbours, and so are copied as one piece.
        places = dict(zip(sorted(batch), host.allocate(len(batch)), strict=True))
        return Save([*batch], [*batch.values()], [places[each] for each in batch], device.turnover)

    def saved(self, save: Save) -> None:
        self._is_saving = False
        for block, key, host_block in zip(save.blocks, save.keys, save.host_blocks, strict=True):
            if not self._device.was_allocated_since(block, save.turnover):
                self.pool.commit([host_block], [key])
        # So that they are evicted here in the order in which they are there.
        self.pool.release(save.host_blocks[::-1])
