"""The order in which a pool's unused blocks are evicted. It knows them by their keys.

This is GreedyDual (Young, 1994). A block expires one lifetime after its last use, the block that
expires first is evicted first, and the clock is the expiry of the last block evicted. The clock
therefore runs as fast as the cache turns over, whatever its size and the request rate.

A block never expires before one that follows it, so a prefix is always evicted from its end.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple

from worker.engines.paged.eviction.lifetimes import BlockKind, Lifetimes

# A block's expiry and kind; the keys before and after it in the prefix that used it last; and the
# latest expiry of the other blocks that follow it. A plain tuple, which the collector skips.
_Rank = tuple[float, BlockKind, int | None, int | None, float]


class Run(NamedTuple):
    """Neighbouring blocks of one prefix that are ranked alike. Runs sort in eviction order."""

    is_retained: bool
    expiry: float
    number: int
    kind: BlockKind
    # Each run counts as one observation, or a few long prompts would decide the lifetimes.
    block_weight: float
    # In the order of the prefix.
    keys: dict[int, None]


class EvictionQueue:
    def __init__(self, retained: Container[int]) -> None:
        """Blocks whose keys are in `retained` go last. Call `requeue` when one leaves it."""
        self.lifetimes = Lifetimes()
        self.clock = 0.0
        self.runs: list[Run] = []
        self._retained = retained
        self._run_of: dict[int, Run] = {}
        # Of the cached blocks, used or not.
        self._ranks: dict[int, _Rank] = {}
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._run_of)

    def __iter__(self) -> Iterator[int]:
        for run in self.runs:
            yield from reversed(run.keys)

    def rank(self, keys: Sequence[int], kinds: Sequence[BlockKind]) -> None:
        """Starts a new lifetime for each block of a cached prefix."""
        wishes = [
            (self.clock + each, BlockKind(at)) for at, each in enumerate(self.lifetimes.current())
        ]
        self._rank(keys, [wishes[kind] for kind in kinds])

    def rank_lent(self, keys: Sequence[int]) -> None:
        """Ranks a cached prefix that another worker has fetched.

        A short continuation goes with it, as it would hold the whole prefix here. It is usually the
        end of the last turn, which the next turn did not repeat.
        """
        rest: list[int] = []
        key, most_blocks = keys[-1], len(keys) // 2
        while len(rest) <= most_blocks and (rank := self._ranks.get(key)) is not None:
            if rank[3] is None or rank[3] not in self._run_of:
                break
            rest.append(key := rank[3])
        keys = [*keys, *rest] if len(rest) <= most_blocks else keys
        self.rank(keys, [BlockKind.LENT] * len(keys))

    def rank_adopted(self, keys: Sequence[int], kind: BlockKind, lifetime: float) -> None:
        """Ranks a cached prefix's new blocks as another worker did. The others lose no time."""
        wish = self.clock + lifetime, kind
        self._rank(keys, [self._ranks.get(key, wish)[:2] for key in keys])

    def push(self, keys: Iterable[int]) -> None:
        """Queues blocks that are no longer used, given last block first."""
        ranks, retained = self._ranks, self._retained
        unranked = self.clock + 1, BlockKind.NEW

        def place(key: int) -> tuple[bool, float, BlockKind]:
            rank = ranks.get(key, unranked)
            return key in retained, rank[0], rank[1]

        for (is_retained, expiry, kind), group in groupby(keys, place):
            members = dict.fromkeys(reversed([*group]))
            run = Run(is_retained, expiry, next(self._numbers), kind, 1 / len(members), members)
            insort(self.runs, run)
            self._run_of.update(dict.fromkeys(members, run))

    def remove(self, keys: Iterable[int]) -> None:
        """Takes out those of the blocks that are queued. They keep their ranks."""
        run_of = self._run_of
        for key in keys:
            if (run := run_of.pop(key, None)) is None:
                continue
            del run.keys[key]
            if not run.keys:
                del self.runs[bisect_left(self.runs, run)]

    def note_hits(self, keys: Iterable[int]) -> None:
        """Learns from the blocks that a prompt has found. Call it before `remove`."""
        for run, group in groupby(map(self._run_of.get, keys)):
            if run is not None and not run.is_retained:
                weight = len([*group]) * run.block_weight
                self.lifetimes.note_hit(run.kind, weight, run.expiry - self.clock)

    def requeue(self, keys: Iterable[int]) -> None:
        """Moves those of the blocks that are queued to their new places. Last block first."""
        if queued := [key for key in keys if key in self._run_of]:
            self.remove(queued)
            self.push(queued)

    def forget(self, key: int) -> None:
        self.remove([key])
        self._ranks.pop(key, None)

    def evict(self, blocks: int) -> list[int]:
        """The keys of the first blocks, which are then forgotten."""
        evicted: list[int] = []
        while len(evicted) < blocks:
            run = self.runs[0]
            taken = min(blocks - len(evicted), len(run.keys))
            evicted += [run.keys.popitem()[0] for _ in range(taken)]
            if not run.keys:
                del self.runs[0]
            if not run.is_retained:
                self.lifetimes.note_eviction(run.kind, taken * run.block_weight)
                self.advance_to(run.expiry)
        for key in evicted:
            del self._run_of[key]
            self._ranks.pop(key, None)
        return evicted

    def advance_to(self, clock: float) -> None:
        if clock > self.clock:
            self.lifetimes.fade(clock - self.clock)
            self.clock = clock

    def prefix_of(self, last_key: int) -> list[int]:
        """The keys up to this one, as far back as they are cached."""
        keys: list[int] = []
        key: int | None = last_key
        while key is not None and key in self._ranks and len(keys) < len(self._ranks):
            keys.append(key)
            key = self._ranks[key][2]
        return keys[::-1]

    def _rank(self, keys: Sequence[int], wishes: Sequence[tuple[float, BlockKind]]) -> None:
        """A block's expiry can fall, but not below that of a block that follows it."""
        ranks = self._ranks
        expiry, child = 0.0, None
        parents = [None, *keys][: len(keys)]
        for key, parent, (wanted, kind) in zip(
            reversed(keys), reversed(parents), reversed(wishes), strict=True
        ):
            branches_expiry = 0.0
            if (old := ranks.get(key)) is not None:
                other, branches_expiry = old[3:]
                if other != child and other in ranks:
                    branches_expiry = max(branches_expiry, ranks[other][0])
            expiry = max(expiry, wanted, branches_expiry)
            ranks[key] = expiry, kind, parent, child, branches_expiry
            child = key
        self.requeue(reversed(keys))
