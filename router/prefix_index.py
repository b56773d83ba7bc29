"""Which prefixes a worker has cached, as its events tell."""

from bisect import bisect_left
from collections.abc import Sequence

from protocol.worker_pb2 import BlockEvent, Snapshot


class PrefixIndex:
    """One for each worker. It may be wrong for a moment, which costs time and nothing else."""

    def __init__(self) -> None:
        self._keys: set[int] = set()
        # None while a snapshot is awaited.
        self._next_event: int | None = None

    def restore(self, snapshot: Snapshot) -> None:
        self._keys = set(snapshot.keys)
        self._next_event = snapshot.next_event

    def apply(self, event: BlockEvent) -> bool:
        """False if this event shows a gap, so that a snapshot must be asked for."""
        self._keys.difference_update(event.removed)
        self._keys.update(event.stored)
        if self._next_event is None:
            return True
        in_order = event.number == self._next_event
        self._next_event = event.number + 1 if in_order else None
        return in_order

    def cached_blocks(self, keys: Sequence[int]) -> int:
        """How many of a prompt's leading blocks are cached."""
        if not keys or keys[0] not in self._keys:
            return 0
        # Engines evict a prefix from its end, so the cached keys are all before the others.
        return bisect_left(keys, True, key=lambda key: key not in self._keys)
