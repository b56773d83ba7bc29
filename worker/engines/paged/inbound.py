"""Sequences that have their blocks, and wait for another worker's KV, or the host tier's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from protocol.block_keys import blocks_for
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import Lender
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.host_tier import HostTier
from worker.engines.paged.sequence import TokenSequence


@dataclass(slots=True, eq=False)
class Borrow:
    """A lender to ask for a ticket."""

    sequence: TokenSequence
    lender: Lender
    keys: list[int]
    skip_blocks: int


@dataclass(slots=True, eq=False)
class Fetch:
    """Blocks to fill from a ticket. They have a reference of their own, because a copy can outlast
    its order: release them once it has certainly stopped."""

    sequence: TokenSequence
    ticket: Ticket
    skip_blocks: int
    into: list[int]


@dataclass(slots=True, eq=False)
class Restore:
    """Blocks to fill from the host tier. Those of both tiers have a reference of their own."""

    sequence: TokenSequence
    host_blocks: list[int]
    into: list[int]


Errand = Borrow | Fetch | Restore


class Inbound:
    """Each sequence takes what its ticket leads to, or else what the host tier and then its lender
    have. It does no I/O: `take_errands` says what to do, and other calls how it went."""

    def __init__(
        self,
        pool: BlockPool,
        host: HostTier,
        block_tokens: int,
        on_done: Callable[[TokenSequence], None],
    ) -> None:
        self._pool = pool
        self._host = host
        self._block_tokens = block_tokens
        self._on_done = on_done
        # With what each is waiting for; None stands for a hand-over.
        self._errands: dict[TokenSequence, Errand | None] = {}
        self._new_errands: list[Errand] = []

    def __len__(self) -> int:
        return len(self._errands)

    def __iter__(self) -> Iterator[TokenSequence]:
        return iter(self._errands)

    def take_errands(self) -> list[Errand]:
        errands, self._new_errands = self._new_errands, []
        return errands

    def is_awaited(self, errand: Errand) -> bool:
        return self._errands.get(errand.sequence) is errand

    def discard(self, sequence: TokenSequence) -> None:
        self._errands.pop(sequence, None)

    def advance(self, sequence: TokenSequence) -> None:
        """Take a sequence that has no copy under way to its next errand, or to `on_done`."""
        ticket, sequence.ticket = sequence.ticket, None
        lender, have_blocks = sequence.lender, sequence.committed_blocks
        keys = sequence.reusable_keys()[: lender.blocks] if lender else []
        if ticket is not None and ticket.tokens > sequence.computed:
            self._fetch(sequence, ticket)
        elif host_blocks := self._host.claim(sequence.reusable_keys(), have_blocks):
            into = sequence.blocks[have_blocks : have_blocks + len(host_blocks)]
            self._pool.retain(into)
            self._begin(Restore(sequence, host_blocks, into))
        elif lender is not None and len(keys) > have_blocks:
            self._begin(Borrow(sequence, lender, keys, have_blocks))
        elif sequence.awaits_hand_over:
            self._errands[sequence] = None
        else:
            sequence.lender = None
            self.discard(sequence)
            self._on_done(sequence)

    def handed_over(self, sequence: TokenSequence) -> None:
        """Its ticket leads to more than an answer from its lender could, so that is not awaited."""
        if sequence in self._errands and isinstance(self._errands[sequence], Borrow | None):
            self.advance(sequence)

    def fetched(self, fetch: Fetch, transport: str, copy_s: float, now_s: float) -> None:
        sequence = fetch.sequence
        if not self.is_awaited(fetch):
            return
        start = sequence.start
        assert start is not None
        start.transferred_tokens += fetch.ticket.tokens - sequence.computed
        start.transport = transport
        start.copy_ms += copy_s * 1e3
        if not sequence.awaits_hand_over:
            start.transfer_ms += sequence.end_stage_ms(now_s)
        sequence.computed = fetch.ticket.tokens
        sequence.commit(self._pool)
        self.advance(sequence)

    def restored(self, restore: Restore) -> None:
        sequence = restore.sequence
        self._host.pool.release(restore.host_blocks)
        if self.is_awaited(restore):
            tokens = len(restore.into) * self._block_tokens
            sequence.computed = sequence.committed_blocks * self._block_tokens + tokens
            if sequence.start is not None:
                own_tokens = sequence.computed - sequence.start.transferred_tokens
                sequence.start.cached_tokens = max(sequence.start.cached_tokens, own_tokens)
            sequence.commit(self._pool)
            self.advance(sequence)
        self._pool.release(restore.into)

    def lent(self, borrow: Borrow, ticket: Ticket | None) -> bool:
        """The lender's answer; None if it gave none. False if the ticket will not be used."""
        if not self.is_awaited(borrow):
            return False
        sequence = borrow.sequence
        most_tokens = len(borrow.keys) * self._block_tokens
        usable = ticket is not None and sequence.computed < ticket.tokens <= most_tokens
        if ticket is None:
            sequence.give_up_on_sources()
        # One that is computing is asked again while it gets on, or while nothing else can be done.
        elif not (borrow.lender.is_computing and (usable or sequence.awaits_hand_over)):
            sequence.lender = None
        sequence.ticket = ticket if usable else None
        self.advance(sequence)
        return usable

    def _fetch(self, sequence: TokenSequence, ticket: Ticket) -> None:
        skip_blocks = sequence.committed_blocks
        into = sequence.blocks[skip_blocks : blocks_for(ticket.tokens, self._block_tokens)]
        self._pool.retain(into)
        self._begin(Fetch(sequence, ticket, skip_blocks, into))

    def _begin(self, errand: Errand) -> None:
        self._errands[errand.sequence] = errand
        self._new_errands.append(errand)
