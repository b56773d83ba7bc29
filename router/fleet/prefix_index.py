"""Which prefixes a worker has cached, as its events tell."""

from bisect import bisect_left
from collections.abc import Sequence

from protocol.worker_pb2 import BlockEvent, Snapshot


class PrefixIndex:
    """One for each worker. It may be wrong for a moment, which costs time and nothing else."""

    def __init__(self) -> None:
        # Those that are cached, and those that our own orders are about to put there.
        # Not a set, which the garbage collector would walk: 0.7 s for ten million keys.
        self.keys: dict[int, None] = {}
        self.host_keys: dict[int, None] = {}
        self._expected: set[int] = set()
        # None while a snapshot is awaited.
        self._next_event: int | None = None

    def restore(self, snapshot: Snapshot) -> None:
        self.keys = dict.fromkeys(snapshot.keys)
        self.host_keys = dict.fromkeys(snapshot.host_keys)
        self._expected = {key for key in self._expected if key not in self.keys}
        self.keys.update(dict.fromkeys(self._expected))
        self._next_event = snapshot.next_event

    def apply(self, event: BlockEvent) -> bool:
        """False if this event shows a gap, so that a snapshot must be asked for."""
        for key in event.removed:
            self.keys.pop(key, None)
        stored = dict.fromkeys(event.stored)
        self.keys.update(stored)
        self._expected.difference_update(stored)
        for key in event.host_removed:
            self.host_keys.pop(key, None)
        self.host_keys.update(dict.fromkeys(event.host_stored))
        if self._next_event is None:
            return True
        in_order = event.number == self._next_event
        self._next_event = event.number + 1 if in_order else None
        return in_order

    def expect(self, keys: Sequence[int]) -> set[int]:
        """So that a burst with one prefix computes it once. Pass the result to `retract`."""
        new_keys = {key for key in keys if key not in self.keys}
        self.keys.update(dict.fromkeys(new_keys))
        self._expected |= new_keys
        return new_keys

    def retract(self, keys: set[int]) -> None:
        """Forget those of the expected keys that no event has confirmed."""
        unconfirmed = keys & self._expected
        for key in unconfirmed:
            self.keys.pop(key, None)
        self._expected -= unconfirmed

    def cached_blocks(self, keys: Sequence[int]) -> int:
        """How many of a prompt's leading blocks are cached, or soon will be."""
        known = self.keys
        if not keys or keys[0] not in known:
            return 0
        # Engines evict a prefix from its end, so the cached keys are all before the others.
        return bisect_left(keys, True, key=lambda key: key not in known)

    def held_blocks(self, keys: Sequence[int], cached_blocks: int) -> int:
        """`cached_blocks`, and those after them that are in the host tier."""
        known = self.host_keys
        if cached_blocks == len(keys) or keys[cached_blocks] not in known:
            return cached_blocks
        return bisect_left(keys, True, lo=cached_blocks, key=lambda key: key not in known)

    def stored_blocks(self, keys: Sequence[int]) -> int:
        """How many of them another worker could fetch now."""
        return bisect_left(keys, True, hi=self.cached_blocks(keys), key=self._expected.__contains__)
