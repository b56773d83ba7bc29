"""What the scheduler asks of whatever runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvtransfer.memory import BlockMemory
from protocol.worker_pb2 import Sampling


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step: compute `tokens`, which sit at positions `start` onwards."""

    tokens: list[int]
    start: int
    # Position p lives in slot p % block_tokens of blocks[p // block_tokens]. The list may run past
    # the chunk. Slots past the chunk's end hold anything, NaN too.
    blocks: list[int]
    # How to draw the token at position `start + len(tokens)`; None in the middle of a prompt.
    sampling: Sampling | None
    # Tokens that the draw must not give.
    banned_tokens: Sequence[int] = ()


class Runner(Protocol):
    """Built and run on one thread, away from the event loop. It is warm once built."""

    @property
    def memory(self) -> BlockMemory: ...

    @property
    def kv_dtype(self) -> str: ...

    @property
    def vocab_size(self) -> int: ...

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        """Write the chunks' KV, and return a token for each chunk that has `sampling`.

        The chunks keep within the spec's `batching`. On return the KV is in memory, where another
        process may read it; no block outside the chunks' positions has been written.
        """
