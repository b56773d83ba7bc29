"""The one owner of a worker's KV blocks: who uses them, what they hold, and which goes next."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import cast


class BlockPool:
    """A block is used (has references), evictable (none, but holds a known prefix) or empty."""

    def __init__(self, total_blocks: int) -> None:
        self.total_blocks = total_blocks
        # How many blocks have been allocated or released, all told.
        self.turnover = 0
        self._references = [0] * total_blocks
        # For each block, the `turnover` when it was last allocated.
        self._births = [0] * total_blocks
        self._key_of: list[int | None] = [None] * total_blocks
        self._block_of: dict[int, int] = {}
        self._empty = list(reversed(range(total_blocks)))
        # Least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._changes: dict[int, bool] = {}

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used_blocks(self) -> int:
        return self.total_blocks - self.free_blocks

    @property
    def cached_blocks(self) -> int:
        return len(self._block_of)

    def match(self, keys: Iterable[int]) -> list[int]:
        """The blocks of the longest cached prefix of `keys`. Takes no reference."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_unused(self, blocks: Iterable[int]) -> int:
        """By how much retaining these would lower `free_blocks`."""
        return sum(block in self._evictable for block in blocks)

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._references[block] += 1

    def allocate(self, count: int) -> list[int]:
        """Blocks with one reference each. There must be that many `free_blocks`."""
        assert count <= self.free_blocks
        kept = max(0, len(self._empty) - count)
        blocks = self._empty[kept:]
        del self._empty[kept:]
        blocks += self._evict(count - len(blocks))
        self.turnover += count
        for block in blocks:
            self._references[block] = 1
            self._births[block] = self.turnover
        # Sorted, so that neighbours in a sequence are neighbours in memory and move as one piece.
        return sorted(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        references, key_of = self._references, self._key_of
        self.turnover += len(blocks)
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            references[block] = left = references[block] - 1
            if left:
                assert left > 0
            elif key_of[block] is None:
                self._empty.append(block)
            else:
                self._evictable[block] = None

    def commit(self, blocks: Sequence[int], keys: Sequence[int]) -> None:
        """Record that used blocks are full, and hold the KV that the keys stand for."""
        block_of, key_of = self._block_of, self._key_of
        for block, key in zip(blocks, keys, strict=True):
            twin = block_of.get(key)
            if twin is None:
                self._changes[key] = True
            elif twin in self._evictable:
                # The key moves to the block in use, lest it be evicted before the keys after it.
                del self._evictable[twin]
                key_of[twin] = None
                self._empty.append(twin)
            else:
                continue
            key_of[block] = key
            block_of[key] = block

    def forget(self, keys: Iterable[int]) -> None:
        """Empty the blocks of these keys, unless they are in use."""
        for key in keys:
            if (block := self._block_of.get(key, -1)) in self._evictable:
                self._drop(block)
                self._empty.append(block)

    def holds(self, key: int) -> bool:
        return key in self._block_of

    def doomed(self, count: int) -> Iterator[tuple[int, int]]:
        """The blocks that allocating that many would evict, in that order, with their keys."""
        for block in islice(self._evictable, max(0, count - len(self._empty))):
            yield block, cast(int, self._key_of[block])

    def was_allocated_since(self, block: int, turnover: int) -> bool:
        return self._births[block] > turnover

    def take_changes(self) -> dict[int, bool]:
        """Keys stored (True) and removed (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self, count: int) -> list[int]:
        blocks = list(islice(self._evictable, count))
        for block in blocks:
            self._drop(block)
        return blocks

    def _drop(self, block: int) -> None:
        key = self._key_of[block]
        assert key is not None
        self._key_of[block] = None
        del self._evictable[block], self._block_of[key]
        self._changes[key] = False
