"""A worker's KV memory, as a transport sees it."""

from typing import Protocol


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
