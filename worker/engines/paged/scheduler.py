"""Decides what each engine step computes. It does no I/O and sees no tensor.

A step is three calls: `plan`, the runner's `run`, and `apply`. Orders may come and go, and fetches
start and end, between any two of them.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from protocol.block_keys import blocks_for
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import Ending, Load, WorkOrder
from worker.engines.interface import Report
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.runner import Chunk
from worker.engines.paged.sequence import TokenSequence
from worker.settings import Batching


@dataclass(slots=True)
class Plan:
    sequences: list[TokenSequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


@dataclass(slots=True)
class Fetch:
    """Blocks to fill from a ticket. They have a reference of their own, because a copy can outlast
    its order: pass them to `release_blocks` once it has certainly stopped."""

    sequence: TokenSequence
    ticket: Ticket
    skip_blocks: int
    into: list[int]


@dataclass(slots=True)
class _Demand:
    """What a waiting sequence will cost, going by the cache as it was when it began to wait."""

    tokens: int
    blocks: int


# Takes an order's id, its computed tokens and their blocks, and returns a ticket.
# The blocks stay in use until they are passed to `release_blocks`.
Offer = Callable[[int, int, list[int]], bytes]


class Scheduler:
    def __init__(
        self,
        total_blocks: int,
        block_tokens: int,
        batching: Batching,
        clock: Callable[[], float],
        offer: Offer,
    ) -> None:
        self.pool = BlockPool(total_blocks)
        self._block_tokens = block_tokens
        self._batching = batching
        self._clock = clock
        self._offer = offer
        self._sequences: dict[int, TokenSequence] = {}
        # Each sequence is in one of these three. Running ones are oldest first.
        self._waiting: OrderedDict[TokenSequence, _Demand] = OrderedDict()
        self._receiving: set[TokenSequence] = set()
        self._running: dict[TokenSequence, None] = {}
        self._waiting_total = _Demand(0, 0)
        self._waiting_tickets = 0
        self._new_fetches: list[Fetch] = []
        self._step: Plan | None = None
        self._free_after_step: list[TokenSequence] = []
        self._computed_prompt_tokens = 0
        self._preemptions = 0

    def add(self, order: WorkOrder, ticket: Ticket | None) -> None:
        """The order must fit the pool by itself, and the ticket cover fewer than all its tokens."""
        sequence = TokenSequence(order, ticket, self._block_tokens, self._clock())
        self._sequences[sequence.order_id] = sequence
        self._enqueue(sequence)

    def cancel(self, order_id: int) -> None:
        if (sequence := self._sequences.get(order_id)) is None:
            return
        self._end(sequence)
        if self._step is not None and sequence in self._step.sequences:
            self._free_after_step.append(sequence)
        else:
            self._free(sequence)

    def order_ids(self) -> list[int]:
        return list(self._sequences)

    def release_blocks(self, blocks: list[int]) -> None:
        self.pool.release(blocks)

    def load(self) -> Load:
        # Every running sequence owes the token that it drew last; that is no queue.
        owed_tokens = sum(len(each.tokens) - each.computed - 1 for each in self._running)
        return Load(
            active_requests=len(self._sequences),
            queued_tokens=self._waiting_total.tokens + owed_tokens,
            used_blocks=self.pool.used_blocks,
            cached_blocks=self.pool.cached_blocks,
            wanted_blocks=self._waiting_total.blocks,
            computed_prompt_tokens=self._computed_prompt_tokens,
            preemptions=self._preemptions,
        )

    # ---- Fetching ----

    def take_fetches(self) -> list[Fetch]:
        """Fetches to start now. They need blocks but no part of a step, so they wait for none."""
        self._admit(Plan(), budget_tokens=0)
        fetches, self._new_fetches = self._new_fetches, []
        return fetches

    def fetch_succeeded(self, fetch: Fetch, transport: str) -> None:
        sequence = fetch.sequence
        if sequence.ended:
            return
        assert sequence.start is not None
        sequence.start.transferred_tokens = fetch.ticket.tokens - sequence.computed
        sequence.start.transport = transport
        sequence.start.transfer_ms = sequence.end_stage_ms(self._clock())
        sequence.computed = fetch.ticket.tokens
        self._commit(sequence)
        self._receiving.remove(sequence)
        self._running[sequence] = None

    def fetch_failed(self, fetch: Fetch) -> None:
        """A cache miss. The sequence gets other blocks, as the copy may still write to these."""
        if not fetch.sequence.ended:
            self._receiving.remove(fetch.sequence)
            self._requeue(fetch.sequence)

    # ---- Stepping ----

    def plan(self) -> Plan | None:
        """The next step, if there is work for one. It must be applied before another is planned."""
        assert self._step is None
        plan = Plan()
        # Streams first, so that a long prompt slows them but never stalls them.
        prefilling = []
        for sequence in list(self._running):
            if sequence.owed_tokens > 1:
                prefilling.append(sequence)
            elif self._make_room(sequence):
                self._schedule(plan, sequence, 1)
        budget_tokens = self._batching.step_tokens - len(plan.chunks)
        for sequence in prefilling:
            if budget_tokens > 0 and sequence in self._running:
                budget_tokens -= self._schedule(plan, sequence, budget_tokens)
        self._admit(plan, budget_tokens)
        self._step = plan if plan.chunks else None
        return self._step

    def apply(self, drawn_tokens: list[int]) -> Report:
        """Take the result of the planned step."""
        assert self._step is not None
        plan, self._step = self._step, None
        report = Report()
        drawn = iter(drawn_tokens)
        for sequence, chunk in zip(plan.sequences, plan.chunks, strict=True):
            token = None if chunk.sampling is None else next(drawn)
            sequence.computed += len(chunk.tokens)
            if chunk.start < sequence.prompt_tokens:
                prompt_end = min(sequence.computed, sequence.prompt_tokens)
                self._computed_prompt_tokens += prompt_end - chunk.start
            if sequence.computed // self._block_tokens > sequence.committed_blocks:
                self._commit(sequence)
            if token is not None and not sequence.ended:
                self._take_token(sequence, token, report)
        while self._free_after_step:
            self._free(self._free_after_step.pop())
        report.block_changes = self.pool.take_changes()
        return report

    def _schedule(self, plan: Plan, sequence: TokenSequence, most_tokens: int) -> int:
        chunk = sequence.next_chunk(most_tokens)
        plan.sequences.append(sequence)
        plan.chunks.append(chunk)
        return len(chunk.tokens)

    def _make_room(self, sequence: TokenSequence) -> bool:
        """Find a slot for the sequence's last token. False if it is, or was just, preempted."""
        if len(sequence.blocks) * self._block_tokens >= len(sequence.tokens):
            return True
        while sequence in self._running and not self.pool.free_blocks:
            # The youngest has the least to compute again, and is not yet in this plan.
            youngest, _ = self._running.popitem()
            self._preemptions += 1
            self._requeue(youngest)
        if sequence not in self._running:
            return False
        sequence.blocks += self.pool.allocate(1)
        return True

    def _take_token(self, sequence: TokenSequence, token: int, report: Report) -> None:
        if sequence.start is not None:
            sequence.start.prefill_ms = sequence.end_stage_ms(self._clock())
            report.starts.append(sequence.start)
            sequence.start = None
        report.tokens.append((sequence.order_id, token, None))
        if (reason := sequence.append(token)) is None:
            return
        ending = Ending(order_id=sequence.order_id, reason=reason)
        self._end(sequence)
        if reason == Ending.HANDED_OFF:
            ending.ticket = self._offer(sequence.order_id, sequence.computed, sequence.blocks)
        else:
            self._free(sequence)
        report.endings.append(ending)

    # ---- Admitting ----

    def _admit(self, plan: Plan, budget_tokens: int) -> None:
        """Admit in order of arrival. Only a fetch may pass those that wait for a step's tokens."""
        if not self._waiting or (budget_tokens <= 0 and not self._waiting_tickets):
            return
        for sequence in list(self._waiting):
            if budget_tokens <= 0 and sequence.ticket is None:
                continue
            if not self._reserve(sequence):
                return
            ticket, sequence.ticket = sequence.ticket, None
            if ticket is not None and ticket.tokens > sequence.computed:
                self._receive(sequence, ticket)
                continue
            self._running[sequence] = None
            if budget_tokens > 0:
                budget_tokens -= self._schedule(plan, sequence, budget_tokens)

    def _reserve(self, sequence: TokenSequence) -> bool:
        """Give a waiting sequence blocks for all its tokens: no two can then stall half-way."""
        admitted = len(self._running) + len(self._receiving)
        if admitted >= self._batching.max_sequences:
            return False
        cached = self.pool.match(sequence.reusable_keys())
        new_blocks = blocks_for(len(sequence.tokens), self._block_tokens) - len(cached)
        # A block is left for each of the others to grow into, or they would preempt this one.
        if new_blocks + self.pool.count_unused(cached) + admitted > self.pool.free_blocks:
            return False
        self._dequeue(sequence)
        self.pool.retain(cached)
        sequence.blocks = cached + self.pool.allocate(new_blocks)
        sequence.committed_blocks = len(cached)
        sequence.computed = len(cached) * self._block_tokens
        # One that was admitted before may find its own blocks now, which saved no work.
        if sequence.start is not None and not sequence.was_admitted:
            sequence.start.cached_tokens = sequence.computed
            sequence.start.queue_ms = sequence.end_stage_ms(self._clock())
        sequence.was_admitted = True
        return True

    def _receive(self, sequence: TokenSequence, ticket: Ticket) -> None:
        skip_blocks = sequence.committed_blocks
        into = sequence.blocks[skip_blocks : blocks_for(ticket.tokens, self._block_tokens)]
        self.pool.retain(into)
        self._receiving.add(sequence)
        self._new_fetches.append(Fetch(sequence, ticket, skip_blocks, into))

    def _enqueue(self, sequence: TokenSequence) -> None:
        cached_blocks = len(self.pool.match(sequence.reusable_keys()))
        known_tokens = cached_blocks * self._block_tokens
        if sequence.ticket is not None:
            known_tokens = max(known_tokens, sequence.ticket.tokens)
            self._waiting_tickets += 1
        length = len(sequence.tokens)
        demand = _Demand(
            length - known_tokens, blocks_for(length, self._block_tokens) - cached_blocks
        )
        self._waiting[sequence] = demand
        self._waiting_total.tokens += demand.tokens
        self._waiting_total.blocks += demand.blocks

    def _dequeue(self, sequence: TokenSequence) -> None:
        if (demand := self._waiting.pop(sequence, None)) is not None:
            self._waiting_total.tokens -= demand.tokens
            self._waiting_total.blocks -= demand.blocks
            self._waiting_tickets -= sequence.ticket is not None

    def _requeue(self, sequence: TokenSequence) -> None:
        self._free(sequence)
        self._enqueue(sequence)
        self._waiting.move_to_end(sequence, last=False)

    # ---- Blocks ----

    def _commit(self, sequence: TokenSequence) -> None:
        keys = sequence.keys()
        full_blocks = sequence.computed // self._block_tokens
        for index in range(sequence.committed_blocks, full_blocks):
            self.pool.commit(sequence.blocks[index], keys[index])
        sequence.committed_blocks = full_blocks

    def _free(self, sequence: TokenSequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.committed_blocks = 0

    def _end(self, sequence: TokenSequence) -> None:
        sequence.ended = True
        del self._sequences[sequence.order_id]
        self._dequeue(sequence)
        self._receiving.discard(sequence)
        self._running.pop(sequence, None)
