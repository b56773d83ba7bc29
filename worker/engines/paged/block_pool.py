"""The one owner of a worker's KV blocks: who uses them, what they hold, and which goes next."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from protocol.worker_pb2 import Retention
from worker.engines.paged.eviction.lifetimes import BlockKind
from worker.engines.paged.eviction.queue import EvictionQueue
from worker.engines.paged.eviction.retention import RetainedPrefixes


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
        self.retained = RetainedPrefixes(total_blocks)
        self.evictable = EvictionQueue(self.retained.keys)
        self._changes: dict[int, bool] = {}

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + len(self.evictable)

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
        return sum(not self._references[block] for block in blocks)

    def retain(self, blocks: Sequence[int], *, is_hit: bool = False) -> None:
        """`is_hit` says that a prompt wants them, which the eviction policy learns from."""
        keys = self._keys_of(blocks)
        if is_hit:
            self.evictable.note_hits(keys)
        self.evictable.remove(keys)
        for block in blocks:
            self._references[block] += 1

    def allocate(self, count: int) -> list[int]:
        """Blocks with one reference each. There must be that many `free_blocks`."""
        assert count <= self.free_blocks
        kept = max(0, len(self._empty) - count)
        blocks = self._empty[kept:]
        del self._empty[kept:]
        # Until the pool is full, nothing is evicted, and the clock goes by how full it is.
        self.evictable.advance_to(self.cached_blocks / (self.total_blocks or 1))
        blocks += map(self._drop, self.evictable.evict(count - len(blocks)))
        self.turnover += count
        for block in blocks:
            self._references[block] = 1
            self._births[block] = self.turnover
        # Sorted, so that neighbours in a sequence are neighbours in memory and move as one piece.
        return sorted(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        references, key_of = self._references, self._key_of
        self.turnover += len(blocks)
        unused_keys = []
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            references[block] = left = references[block] - 1
            if left:
                assert left > 0
            elif (key := key_of[block]) is None:
                self._empty.append(block)
            else:
                unused_keys.append(key)
        self.evictable.push(unused_keys)

    def rank(self, keys: Sequence[int], kinds: Sequence[BlockKind]) -> None:
        """Says what a prefix's blocks were to the request that has finished with them."""
        cached_blocks = len(self.match(keys))
        self.evictable.rank(keys[:cached_blocks], kinds[:cached_blocks])

    def keep(self, tenant: str, keys: Sequence[int], terms: Retention, now_s: float) -> None:
        """Has a prefix evicted after all ordinary blocks, until its retention ends."""
        ended = self.retained.add(tenant, keys, terms, now_s)
        self.evictable.requeue(dict.fromkeys([*ended, *reversed(keys)]))

    def expire_retentions(self, now_s: float) -> None:
        self.evictable.requeue(self.retained.expire(now_s))

    def commit(self, blocks: Sequence[int], keys: Sequence[int]) -> None:
        """Record that used blocks are full, and hold the KV that the keys stand for."""
        block_of, key_of = self._block_of, self._key_of
        for block, key in zip(blocks, keys, strict=True):
            twin = block_of.get(key)
            if twin is None:
                self._changes[key] = True
            elif not self._references[twin]:
                # The key moves to the block in use, lest it be evicted before the keys after it.
                self.evictable.remove([key])
                key_of[twin] = None
                self._empty.append(twin)
            else:
                continue
            key_of[block] = key
            block_of[key] = block

    def forget(self, keys: Iterable[int]) -> None:
        """Empty the blocks of these keys, unless they are in use."""
        for key in keys:
            if (block := self._block_of.get(key)) is not None and not self._references[block]:
                self.evictable.forget(key)
                self._empty.append(self._drop(key))

    def holds(self, key: int) -> bool:
        return key in self._block_of

    def doomed(self, count: int) -> Iterator[tuple[int, int]]:
        """The blocks that allocating that many would evict, in that order, with their keys."""
        for key in islice(self.evictable, max(0, count - len(self._empty))):
            yield self._block_of[key], key

    def was_allocated_since(self, block: int, turnover: int) -> bool:
        return self._births[block] > turnover

    def take_changes(self) -> dict[int, bool]:
        """Keys stored (True) and removed (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _keys_of(self, blocks: Iterable[int]) -> list[int]:
        return [key for block in blocks if (key := self._key_of[block]) is not None]

    def _drop(self, key: int) -> int:
        block = self._block_of.pop(key)
        self._key_of[block] = None
        self._changes[key] = False
        return block
