"""What the scheduler asks of whatever runs the model."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from kvtransfer.memory import BlockMemory
from protocol.step_costs import attention_of
from protocol.worker_pb2 import Ending, Feature, Sampling, TokenLogprobs, WorkOrder
from worker.engines.paged.shared_prefixes import PrefixSharing, Reader

NO_ADAPTER = -1


def pending_token(draw: int) -> int:
    """A placeholder for a token that the previous step sampled and the host has not yet seen."""
    return ~draw


@dataclass(slots=True, eq=False)
class TokenHistory:
    """State for an order with sampling options such as penalties. It lasts as long as the order."""

    order: WorkOrder
    # The prompt and the reply so far. It grows when a step is applied, which may be while the next
    # is launched, so a runner takes a sequence's last token from its chunk.
    tokens: Sequence[int]
    # The runner's own, such as a grammar's state.
    state: Any = None


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step: compute `tokens`, which sit at positions `start` onwards.

    A chunk sees the KV of all the step's chunks, so it may go on from the one before it.
    """

    tokens: Sequence[int]
    start: int
    # Position p lives in slot p % block_tokens of blocks[p // block_tokens]. The list may run past
    # the chunk. Slots past the chunk's end hold anything, NaN too.
    blocks: list[int]
    # How to draw the token at position `start + len(tokens)`; None in the middle of a prompt.
    sampling: Sampling | None
    # Tokens that the draw must not give.
    banned_tokens: Sequence[int] = ()
    history: TokenHistory | None = None
    adapter_slot: int = NO_ADAPTER


@dataclass(slots=True)
class Drawn:
    """A step's results. The mappings are keyed by a chunk's place in the step."""

    # One for each chunk that has `sampling`.
    tokens: list[int]
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    # While a prompt is scored: for each of the chunk's tokens, of the prompt token that follows it.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    # Why an order cannot go on, in words for its client. Its token is ignored.
    faults: dict[int, str] = field(default_factory=dict)
    # The tokens after the first, one for each draft that held. Their KV is computed but the last's.
    further_tokens: dict[int, list[int]] = field(default_factory=dict)
    # The host's time for queueing the step on a GPU, less any wait for grammars' masks.
    launch_s: float = field(default=0, compare=False)


class StepWork(NamedTuple):
    """What a step's time depends on."""

    streams: int
    # The streams' contexts, without `unread_tokens`.
    context_tokens: int
    prefill_tokens: int
    attention: int
    # What the streams save by reading their shared prefixes together.
    unread_tokens: int = 0

    @classmethod
    def of(cls, chunks: Sequence[Chunk], sharing: PrefixSharing | None = None) -> "StepWork":
        streams = context_tokens = prefill_tokens = attention = 0
        for chunk in chunks:
            if (tokens := len(chunk.tokens)) == 1:
                streams += 1
                context_tokens += chunk.start + 1
            else:
                prefill_tokens += tokens
                attention += attention_of(chunk.start, tokens)
        unread = _unread_tokens(chunks, sharing) if sharing else 0
        return cls(streams, context_tokens - unread, prefill_tokens, attention, unread)


def _unread_tokens(chunks: Sequence[Chunk], sharing: PrefixSharing) -> int:
    streams = [chunk for chunk in chunks if len(chunk.tokens) == 1]
    if not sharing.is_possible([chunk.blocks for chunk in streams]):
        return 0
    return sharing.unread_tokens([Reader(chunk.blocks, chunk.start, 1, False) for chunk in streams])


class HostMemory(Protocol):
    """KV blocks in host memory. Steps keep running while blocks are copied to or from it."""

    total_blocks: int

    async def save(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None: ...

    async def restore(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None: ...


@dataclass(frozen=True)
class AdapterMemory:
    slots: int
    # Takes an adapter's id and a slot. Steps begun before it still see what the slot held.
    load: Callable[[str, int], Awaitable[None]]
    ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class DraftModel:
    """A draft model has its own KV under the same block ids, and accepts `pending_token`s."""

    run: Callable[[Sequence[Chunk]], Awaitable[Drawn]]
    vocab_size: int


@dataclass(frozen=True)
class RunnerInfo:
    memory: BlockMemory
    kv_dtype: str
    vocab_size: int
    features: frozenset[Feature] = frozenset()
    # Whatever else must be equal for two workers to exchange KV.
    details: Mapping[str, str] = field(default_factory=dict)
    # Whether `run` takes the next step, with `pending_token`s, while one is under way.
    overlaps: bool = False
    host: HostMemory | None = None
    adapters: AdapterMemory | None = None
    draft: DraftModel | None = None
    # The share of a layer's experts that one token uses, or 0 for a dense model.
    expert_fraction: float = 0
    # None if each sequence reads all of its own context.
    prefix_sharing: PrefixSharing | None = None


class GrammarError(Exception):
    """An order's grammar cannot be used. The message is meant for its client."""

    def __init__(self, message: str, reason: Ending.Reason = Ending.REJECTED) -> None:
        super().__init__(message)
        self.reason = reason


class Runner(Protocol):
    """Called on the worker's event loop, which it must not block."""

    async def open(self) -> RunnerInfo:
        """Load the model and warm up. Raises SetupError if the operator can fix the cause."""

    async def prepare(self, history: TokenHistory) -> None:
        """Compile an order's grammar, while steps go on. Raises GrammarError."""

    async def run(self, chunks: Sequence[Chunk]) -> Drawn:
        """Write the chunks' KV, and draw a token for each chunk that has `sampling`.

        The chunks keep within the spec's `batching`. On return the KV is in memory, where another
        process may read it; no block outside the chunks' positions has been written.
        """

    def close(self) -> None: ...
