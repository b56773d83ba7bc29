"""Remembers what workers have lately evicted, so that a conversation is known when it comes back.

A worker cannot do this for itself: once it has evicted a conversation, the next turn may go to any
worker. Every router hears of every eviction, so it does not matter which router gets that turn.
"""

from collections.abc import Sequence

# One block in this many is remembered, so a prefix can seem a few blocks shorter than it was.
_STRIDE = 8
# A key is remembered until the workers' caches have been replaced one to two times this often.
_TURNOVERS = 2
# For each of the two generations. It bounds the memory to about 80 MB.
_MOST_KEYS = 500_000


class EvictedPrefixes:
    def __init__(self) -> None:
        # What the workers can cache together.
        self.total_blocks = 0
        # Not sets, which the garbage collector would walk.
        self._newer: dict[int, None] = {}
        self._older: dict[int, None] = {}

    def add(self, removed_keys: Sequence[int]) -> None:
        self._newer.update(dict.fromkeys(removed_keys[::_STRIDE]))
        if len(self._newer) > min(_TURNOVERS * self.total_blocks / _STRIDE, _MOST_KEYS):
            self._newer, self._older = {}, self._newer

    def reused_blocks(self, keys: Sequence[int], cached_blocks: int) -> int:
        """How many leading blocks earlier requests had too, if that many are still cached."""
        newer, older = self._newer, self._older
        for blocks in range(len(keys), cached_blocks, -1):
            if (key := keys[blocks - 1]) in newer or key in older:
                return blocks
        return cached_blocks
