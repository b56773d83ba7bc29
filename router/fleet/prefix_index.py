"""Which prefixes a worker has cached, as its events tell."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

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
        # Called with keys that may have been added or removed.
        self.on_change: Callable[[Iterable[int]], None] | None = None

    def clear(self) -> None:
        self._expected.clear()
        self.restore(Snapshot())

    def restore(self, snapshot: Snapshot) -> None:
        before = self.keys, self.host_keys
        self.keys = dict.fromkeys(snapshot.keys)
        self.host_keys = dict.fromkeys(snapshot.host_keys)
        self._expected = {key for key in self._expected if key not in self.keys}
        self.keys.update(dict.fromkeys(self._expected))
        self._next_event = snapshot.next_event
        self._tell(*before, self.keys, self.host_keys)

    def apply(self, event: BlockEvent) -> bool:
        """False if this event shows a gap, so that a snapshot must be asked for."""
        _update(self.keys, removed := event.removed[:], stored := event.stored[:])
        self._expected.difference_update(stored)
        self._tell(removed, stored)
        if event.host_removed or event.host_stored:
            _update(self.host_keys, event.host_removed, event.host_stored)
            self._tell(event.host_removed, event.host_stored)
        if self._next_event is None:
            return True
        in_order = event.number == self._next_event
        self._next_event = event.number + 1 if in_order else None
        return in_order

    def expect(self, keys: Sequence[int]) -> set[int]:
        """Mark blocks as cached in advance, so that a burst with one prefix computes it once.

        Pass the result to `retract`.
        """
        new_keys = {key for key in keys if key not in self.keys}
        self.keys.update(dict.fromkeys(new_keys))
        self._expected |= new_keys
        self._tell(new_keys)
        return new_keys

    def retract(self, keys: set[int]) -> None:
        """Forget those of the expected keys that no event has confirmed."""
        if unconfirmed := keys & self._expected:
            _update(self.keys, unconfirmed, ())
            self._expected -= unconfirmed
            self._tell(unconfirmed)

    def cached_blocks(self, keys: Sequence[int], guess: int = 0) -> int:
        """How many of a prompt's leading blocks are cached, or soon will be.

        A right `guess` spares the search.
        """
        known = self.keys
        if not keys or keys[0] not in known:
            return 0
        if guess and keys[guess - 1] in known and (guess == len(keys) or keys[guess] not in known):
            return guess
        # Engines evict a prefix from its end, so the cached keys are all before the others.
        return bisect_left(keys, True, key=lambda key: key not in known)

    def held_blocks(self, keys: Sequence[int], cached_blocks: int) -> int:
        """`cached_blocks`, and those after them that are in the host tier."""
        known = self.host_keys
        if cached_blocks == len(keys) or keys[cached_blocks] not in known:
            return cached_blocks
        return bisect_left(keys, True, lo=cached_blocks, key=lambda key: key not in known)

    def stored_blocks(self, keys: Sequence[int], cached_blocks: int) -> int:
        """How many of the `cached_blocks` another worker could fetch now."""
        return bisect_left(keys, True, hi=cached_blocks, key=self._expected.__contains__)

    def _tell(self, *changed_keys: Iterable[int]) -> None:
        if self.on_change is not None:
            self.on_change(chain(*changed_keys))


def _update(known: dict[int, None], removed: Iterable[int], stored: Iterable[int]) -> None:
    for key in removed:
        known.pop(key, None)
    known.update(dict.fromkeys(stored))
