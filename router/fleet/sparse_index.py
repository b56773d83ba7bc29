"""Which workers of a group have a block, for one block in eight.

Asking each of a thousand workers' own indexes takes a thousand CPU cache misses. A prompt's deepest
sampled block names the few worth asking, and overlooks at most the blocks up to the next sample.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress

from router.fleet.worker_view import WorkerView

# Keys are hashes, so those whose low bits are 0 lie at random, and alike in every prompt.
_LOW_BITS = 0b111
_BINARY_DIGITS = bytes.maketrans(b"01", b"\0\1")


class SparseIndex:
    def __init__(self) -> None:
        # A bit for each worker: the garbage collector does not walk a dict of integers.
        self._holders: dict[int, int] = {}
        # By bit, with None where one is free.
        self._workers: list[WorkerView | None] = []

    def add(self, worker: WorkerView) -> None:
        if None not in self._workers:
            self._workers.append(None)
        at = self._workers.index(None)
        self._workers[at] = worker
        worker.index.on_change = partial(self._follow, worker, 1 << at)
        self._follow(worker, 1 << at, chain(worker.index.keys, worker.index.host_keys))

    def remove(self, worker: WorkerView) -> None:
        """Its own index stays as it is, since it may be moving to another group."""
        at, index = self._workers.index(worker), worker.index
        self._workers[at] = index.on_change = None
        self._follow(worker, 1 << at, chain(index.keys, index.host_keys))

    def holders_by_depth(self, keys: Sequence[int]) -> Iterator[list[WorkerView]]:
        """The holders of each sampled key, deepest first. No worker is listed twice."""
        seen = 0
        for key in reversed(keys):
            if not key & _LOW_BITS and (holders := self._holders.get(key, 0) & ~seen):
                seen |= holders
                bits = f"{holders:b}"[::-1].encode().translate(_BINARY_DIGITS)
                yield list(filter(None, compress(self._workers, bits)))

    def _follow(self, worker: WorkerView, bit: int, changed_keys: Iterable[int]) -> None:
        index, holders = worker.index, self._holders
        is_followed = index.on_change is not None
        for key in [each for each in changed_keys if not each & _LOW_BITS]:
            others = holders.get(key, 0) & ~bit
            if is_followed and (key in index.keys or key in index.host_keys):
                # Most have one holder, and then share its integer.
                holders[key] = others | bit if others else bit
            elif others:
                holders[key] = others
            else:
                holders.pop(key, None)
