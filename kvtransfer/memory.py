"""A worker's KV memory, as a transport sees it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class BlockMemory(Protocol):
    """One allocation that never moves: block `n` starts at `address + n * block_bytes`.

    `read` and `write` are called from any thread, also while a step runs, but never on a block
    that the step writes. They return once the copy is complete.
    """

    @property
    def address(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    @property
    def total_blocks(self) -> int: ...

    @property
    def gpu_index(self) -> int | None:
        """None for host memory."""

    def read(self, block: int) -> bytes: ...

    def write(self, block: int, data: bytes) -> None: ...


def merge_runs(source: Sequence[int], into: Sequence[int]) -> NDArray[np.uint64]:
    """Merges adjacent blocks into rows of (first source block, first target block, count).

    Each piece costs NIXL 6 to 8 µs, more than copying a 4 MiB block on a GPU does.
    """
    runs: list[list[int]] = []
    for theirs, ours in sorted(zip(source, into, strict=True)):
        if runs and (theirs - runs[-1][0], ours - runs[-1][1]) == (runs[-1][2],) * 2:
            runs[-1][2] += 1
        else:
            runs.append([theirs, ours, 1])
    return np.array(runs, dtype=np.uint64)
