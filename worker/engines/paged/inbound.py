"""Sequences that have their blocks, and wait for another worker's KV, or the host tier's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from protocol.block_keys import blocks_for
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import KvSource
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.host_tier import HostTier
from worker.engines.paged.sequence import TokenSequence


@dataclass(slots=True, eq=False)
class Borrow:
    """A request to another worker for a ticket to a prefix that it has cached."""

    sequence: TokenSequence
    kv_source: KvSource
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


KvLoad = Borrow | Fetch | Restore


class Inbound:
    """Each sequence takes what its ticket leads to, or else what the host tier and then its KV
    source have. It does no I/O: `take_kv_loads` says what to do, and other calls how it went."""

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
        # With what each is waiting for; None stands for a `KvReady`.
        self._kv_loads: dict[TokenSequence, KvLoad | None] = {}
        self._new_kv_loads: list[KvLoad] = []

    def __len__(self) -> int:
        return len(self._kv_loads)

    def __iter__(self) -> Iterator[TokenSequence]:
        return iter(self._kv_loads)

    def take_kv_loads(self) -> list[KvLoad]:
        kv_loads, self._new_kv_loads = self._new_kv_loads, []
        return kv_loads

    def is_awaited(self, kv_load: KvLoad) -> bool:
        return self._kv_loads.get(kv_load.sequence) is kv_load

    def discard(self, sequence: TokenSequence) -> None:
        self._kv_loads.pop(sequence, None)

    def advance(self, sequence: TokenSequence) -> None:
        """Take a sequence that has no copy under way to its next KV load, or to `on_done`."""
        ticket, sequence.ticket = sequence.ticket, None
        kv_source, have_blocks = sequence.kv_source, sequence.committed_blocks
        keys = sequence.reusable_keys()[: kv_source.blocks] if kv_source else []
        if ticket is not None and ticket.tokens > sequence.computed:
            self._fetch(sequence, ticket)
        elif host_blocks := self._host.claim(sequence.reusable_keys(), have_blocks):
            into = sequence.blocks[have_blocks : have_blocks + len(host_blocks)]
            self._pool.retain(into)
            self._begin(Restore(sequence, host_blocks, into))
        elif kv_source is not None and len(keys) > have_blocks:
            self._begin(Borrow(sequence, kv_source, keys, have_blocks))
        elif sequence.awaits_kv:
            self._kv_loads[sequence] = None
        else:
            sequence.kv_source = None
            self.discard(sequence)
            self._on_done(sequence)

    def on_kv_ready(self, sequence: TokenSequence) -> None:
        """The prefill worker's ticket covers more than the KV source could, so stop waiting for the
        source."""
        if sequence in self._kv_loads and isinstance(self._kv_loads[sequence], Borrow | None):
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
        if not sequence.awaits_kv:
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
        """Records the KV source's ticket, or None if it gave none. Returns False if the ticket will
        not be used."""
        if not self.is_awaited(borrow):
            return False
        sequence = borrow.sequence
        most_tokens = len(borrow.keys) * self._block_tokens
        usable = ticket is not None and sequence.computed < ticket.tokens <= most_tokens
        if ticket is None:
            sequence.give_up_on_sources()
        # One that is computing is asked again while it gets on, or while nothing else can be done.
        elif not (borrow.kv_source.is_computing and (usable or sequence.awaits_kv)):
            sequence.kv_source = None
        sequence.ticket = ticket if usable else None
        self.advance(sequence)
        return usable

    def _fetch(self, sequence: TokenSequence, ticket: Ticket) -> None:
        skip_blocks = sequence.committed_blocks
        into = sequence.blocks[skip_blocks : blocks_for(ticket.tokens, self._block_tokens)]
        self._pool.retain(into)
        self._begin(Fetch(sequence, ticket, skip_blocks, into))

    def _begin(self, kv_load: KvLoad) -> None:
        self._kv_loads[kv_load.sequence] = kv_load
        self._new_kv_loads.append(kv_load)
