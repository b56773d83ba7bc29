"""Counts the nodes that workers of several sizes take."""

from collections import Counter
from collections.abc import Iterable

# Ray counts a resource in ten-thousandths.
_PARTS = 10_000


def nodes_to_hold(workers: Iterable[tuple[float, int]], node_gpus: int) -> int:
    """`workers` has pairs of the GPUs that one worker takes, and how many such workers there are.

    Each worker must fit on a node. One that takes a fraction of a GPU takes it from a single GPU.
    """
    whole: Counter[int] = Counter()
    fractions: Counter[int] = Counter()
    for gpus, count in workers:
        if gpus >= 1:
            whole[round(gpus)] += count
        elif gpus:
            fractions[int(gpus * _PARTS + 1e-6)] += count
    whole[1] += _bins(fractions, _PARTS)
    return _bins(whole, node_gpus)


def _bins(counts_by_size: Counter[int], capacity: int) -> int:
    """Best-fit decreasing. Bins with equal room are filled together, so large counts are quick."""
    enough = counts_by_size.total()
    bins_by_room = Counter({capacity: enough})
    for size, left in sorted(counts_by_size.items(), reverse=True):
        for room in sorted(bins_by_room):
            while left and room >= size and bins_by_room[room]:
                in_each = min(left, room // size)
                filled = min(bins_by_room[room], left // in_each)
                bins_by_room[room] -= filled
                bins_by_room[room - in_each * size] += filled
                left -= filled * in_each
    return enough - bins_by_room[capacity]
