"""Decides what each engine step computes. It does no I/O and sees no tensor.

A step is three calls: `plan`, the runner's `run`, and `apply`. Orders may come and go, and fetches
start and end, between any two of them. One more step may be planned before the first is applied.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from protocol.block_keys import blocks_for
from protocol.step_costs import DUE_SOON_S, attention_of
from protocol.tokens import order_tokens
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import Ending, Load, TokenLogprobs, WorkOrder
from worker.engines.interface import Report
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.host_tier import HostTier
from worker.engines.paged.inbound import Fetch, Inbound, KvLoad
from worker.engines.paged.runner import NO_ADAPTER, Chunk, Drawn
from worker.engines.paged.sequence import SchedulerLoad, TokenSequence
from worker.engines.paged.turns import Turns
from worker.settings import Batching

# A larger step is hardly more efficient, so one that ends a prompt takes on no more than this.
_EFFICIENT_STEP_TOKENS = 2048
# Less than this is computed twice sooner than it is waited for.
_WORTH_SHARING_TOKENS = 256
# Prompts at this priority or below, such as those of `baton batch`, are background work. A new
# request has to wait for the running step, so they get small steps while others have come lately.
_BACKGROUND_PRIORITY = -5000
_BACKGROUND_STEP_TOKENS = 512
_FOREGROUND_MEMORY_S = 60


@dataclass(slots=True)
class StepPlan:
    sequences: list[TokenSequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    draws: int = 0

    def add(self, sequence: TokenSequence, most_tokens: int) -> Chunk:
        chunk = sequence.next_chunk(most_tokens)
        self.sequences.append(sequence)
        self.chunks.append(chunk)
        sequence.planned += len(chunk.tokens)
        if chunk.sampling is not None:
            sequence.draw = self.draws
            self.draws += 1
        return chunk


# Takes an order's id, its computed tokens and their blocks, and returns a ticket.
# The blocks stay in use until they are released in the pool.
Offer = Callable[[int, int, list[int]], bytes]


class Scheduler:
    def __init__(
        self,
        total_blocks: int,
        block_tokens: int,
        batching: Batching,
        clock: Callable[[], float],
        offer: Offer,
        host_blocks: int = 0,
    ) -> None:
        self.pool = BlockPool(total_blocks)
        self.host = HostTier(self.pool, host_blocks)
        self._block_tokens = block_tokens
        self.batching = batching
        self._clock = clock
        self._offer = offer
        self._turns = Turns()
        self._sequences: dict[int, TokenSequence] = {}
        # Each sequence is in one of these three. Running ones are oldest first.
        self._waiting: dict[TokenSequence, SchedulerLoad] = {}
        self.inbound = Inbound(self.pool, self.host, block_tokens, self._run)
        self._running: dict[TokenSequence, None] = {}
        # Those of the running that owe more than the token that they drew last.
        self._prefilling: dict[TokenSequence, None] = {}
        self._waiting_total = SchedulerLoad()
        self._steps: deque[StepPlan] = deque()
        self._context_tokens = 0
        self._computed_prompt_tokens = 0
        self._preemptions = 0
        self._foreground_until_s = -1.0

    def add(self, order: WorkOrder, ticket: Ticket | None) -> TokenSequence:
        """The order must fit the pool by itself, and the ticket cover fewer than all its tokens."""
        if (sequence := self._sequences.get(order.order_id)) is not None:
            self._on_kv_ready(sequence, order, ticket)
            return sequence
        sequence = TokenSequence(order, ticket, self._block_tokens, self._clock())
        self._sequences[sequence.order_id] = sequence
        self.pool.expire_retentions(self._clock())
        if order.priority > _BACKGROUND_PRIORITY:
            self._foreground_until_s = self._clock() + _FOREGROUND_MEMORY_S
        self._context_tokens += 0 if sequence.prefill_only else sequence.length
        self._enqueue(sequence)
        return sequence

    def cancel(self, order_id: int) -> None:
        if (sequence := self._sequences.get(order_id)) is None:
            return
        self._end(sequence)
        if not sequence.planned:
            self._free(sequence)

    def order_ids(self) -> list[int]:
        return list(self._sequences)

    def load(self) -> Load:
        tokens, attention, blocks = self._waiting_total
        soon_s = self._clock() + DUE_SOON_S
        deferrable_tokens = sum(d.tokens for s, d in self._waiting.items() if s.due_s > soon_s)
        for sequence in self._prefilling:
            tokens += sequence.owed_tokens
            deferrable_tokens += sequence.owed_tokens if sequence.due_s > soon_s else 0
            attention += attention_of(sequence.computed, sequence.owed_tokens)
        for sequence in self.inbound:
            demand = self._demand(sequence, sequence.committed_blocks)
            tokens, attention = tokens + demand.tokens, attention + demand.attention
        return Load(
            active_requests=len(self._sequences),
            queued_tokens=tokens,
            queued_attention=attention,
            deferrable_tokens=deferrable_tokens,
            context_tokens=self._context_tokens,
            used_blocks=self.pool.used_blocks,
            cached_blocks=self.pool.cached_blocks,
            wanted_blocks=blocks,
            host_blocks=self.host.pool.cached_blocks,
            computed_prompt_tokens=self._computed_prompt_tokens,
            preemptions=self._preemptions,
        )

    # ---- Fetching ----

    def take_kv_loads(self) -> list[KvLoad]:
        """What KV to bring in now. It needs no part of a step, so it waits for none."""
        if any(each.has_source for each in self._waiting):
            self._fill(StepPlan(), budget_tokens=0)
        return self.inbound.take_kv_loads()

    def fetch_failed(self, fetch: Fetch) -> None:
        """A cache miss. The sequence gets other blocks, as the copy may still write to these."""
        sequence = fetch.sequence
        if self.inbound.is_awaited(fetch):
            sequence.give_up_on_sources()
            self.inbound.discard(sequence)
            self._requeue(sequence)

    def _on_kv_ready(
        self, sequence: TokenSequence, order: WorkOrder, ticket: Ticket | None
    ) -> None:
        sequence.tokens.append(order_tokens(order)[-1])
        sequence.kv_source, sequence.awaits_kv = None, False
        if sequence.start is not None and not sequence.start.transfer_failed:
            sequence.ticket = ticket
        # Until now it was the prefill that the client waited for.
        sequence.end_stage_ms(self._clock())
        self.inbound.on_kv_ready(sequence)

    # ---- Stepping ----

    def plan(self) -> StepPlan | None:
        """The next step, if there is work for one that need not wait for the step under way."""
        if self._steps and not self._can_plan_ahead():
            return None
        plan = StepPlan()
        # Streams first, so that a long prompt slows them but never stalls them.
        for sequence in list(self._running):
            if sequence.planned and not sequence.unplanned_tokens:
                is_due = sequence.later_tokens > 0
            else:
                is_due = sequence not in self._prefilling
            if is_due and self._make_room(sequence):
                plan.add(sequence, 1)
        if self._waiting or self._prefilling:
            self._fill(plan, self.batching.step_tokens - len(plan.chunks))
        if not plan.chunks:
            return None
        self._steps.append(plan)
        return plan

    def apply(self, drawn: Drawn) -> Report:
        """Take the result of the oldest step that is planned."""
        plan, report = self._steps.popleft(), Report()
        for index, scores in drawn.prompt_logprobs.items():
            if (start := plan.sequences[index].start) is not None:
                start.prompt_logprobs.extend(scores)
        for index, fault in drawn.faults.items():
            if not (sequence := plan.sequences[index]).ended:
                self._end(sequence)
                ending = Ending(order_id=sequence.order_id, reason=Ending.REJECTED, detail=fault)
                report.endings.append(ending)
        tokens = iter(drawn.tokens)
        for index, (sequence, chunk) in enumerate(zip(plan.sequences, plan.chunks, strict=True)):
            sequence.planned -= len(chunk.tokens)
            sequence.computed += len(chunk.tokens)
            if chunk.start < sequence.prompt_tokens:
                prompt_end = min(sequence.computed, sequence.prompt_tokens)
                self._computed_prompt_tokens += prompt_end - chunk.start
            # An order that has ended holds no adapter, so another's may have been in its slot.
            is_sound = not sequence.ended or chunk.adapter_slot == NO_ADAPTER
            if chunk.sampling is not None:
                self._take_token(sequence, next(tokens), drawn.logprobs.get(index), report)
            for token in drawn.further_tokens.get(index, ()):
                if not sequence.ended:
                    sequence.computed += 1
                    report.accepted_drafts.append(sequence.order_id)
                    self._take_token(sequence, token, None, report)
            if is_sound and sequence.computed // self._block_tokens > sequence.committed_blocks:
                sequence.commit(self.pool)
            if sequence.ended and not sequence.planned:
                self._free(sequence)
        report.block_changes = self.pool.take_changes()
        return report

    def _can_plan_ahead(self) -> bool:
        """False if a sequence must be preempted."""
        free_blocks, running = self.pool.free_blocks, self._running
        return len(running) <= free_blocks or sum(map(self._is_full, running)) <= free_blocks

    def _is_full(self, sequence: TokenSequence) -> bool:
        return len(sequence.blocks) * self._block_tokens <= sequence.computed + sequence.planned

    def _make_room(self, sequence: TokenSequence) -> bool:
        """Find a slot for the sequence's last token. False if it is, or was just, preempted."""
        if not self._is_full(sequence):
            return True
        while sequence in self._running and not self.pool.free_blocks:
            # The youngest has the least to compute again, and is not yet in this plan.
            youngest, _ = self._running.popitem()
            self._prefilling.pop(youngest, None)
            self._preemptions += 1
            self._requeue(youngest)
        if sequence not in self._running:
            return False
        sequence.blocks += self.pool.allocate(1)
        return True

    def _take_token(
        self, sequence: TokenSequence, token: int, logprobs: TokenLogprobs | None, report: Report
    ) -> None:
        if sequence.ended:
            return
        self._prefilling.pop(sequence, None)
        if sequence.start is not None:
            sequence.start.prefill_ms = sequence.end_stage_ms(self._clock())
            report.starts.append(sequence.start)
            sequence.start = None
        report.tokens.append((sequence.order_id, token, logprobs))
        self._context_tokens += not sequence.prefill_only
        if (reason := sequence.append(token)) is None:
            return
        ending = Ending(order_id=sequence.order_id, reason=reason)
        self._end(sequence)
        if reason == Ending.HANDED_OFF:
            sequence.commit(self.pool)
            sequence.rank(self.pool, self._clock())
            blocks, sequence.blocks = sequence.blocks, []
            ending.ticket = self._offer(sequence.order_id, sequence.computed, blocks)
        report.endings.append(ending)

    # ---- Admitting ----

    def _fill(self, plan: StepPlan, budget_tokens: int) -> None:
        """Spends the token budget on prompts in queue order. No prompt gets blocks while an earlier
        one waits for them."""
        has_room = True
        spent_tokens = 0
        for sequence in self._turns.in_order([*self._prefilling, *self._waiting]):
            if self._gives_way(sequence):
                budget_tokens = min(budget_tokens, _BACKGROUND_STEP_TOKENS)
            if sequence in self._waiting:
                if has_room and (spent_tokens < budget_tokens or sequence.has_source):
                    has_room = self._admit(sequence)
                if sequence not in self._running:
                    continue
            if spent_tokens < budget_tokens and sequence.unplanned_tokens > 0:
                chunk = plan.add(sequence, budget_tokens - spent_tokens)
                spent_tokens += len(chunk.tokens)
                self._turns.charge(sequence.tenant, len(chunk.tokens))
                if chunk.sampling is not None:
                    budget_tokens = min(budget_tokens, _EFFICIENT_STEP_TOKENS)

    def _gives_way(self, sequence: TokenSequence) -> bool:
        is_background = sequence.priority <= _BACKGROUND_PRIORITY and not sequence.is_streaming
        return is_background and self._clock() < self._foreground_until_s

    def _admit(self, sequence: TokenSequence) -> bool:
        """Give a sequence blocks for all its tokens, so that no two can stall half-way.

        False if there is no room. One that waits for something else is passed over.
        """
        admitted = len(self._running) + len(self.inbound)
        if admitted >= self.batching.max_sequences:
            return False
        keys = sequence.reusable_keys()
        cached = self.pool.match(keys)
        if not sequence.is_prepared or self._is_coming(sequence, keys, len(cached)):
            return True
        new_blocks = blocks_for(sequence.length, self._block_tokens) - len(cached)
        # A block is left for each of the others to grow into, or they would preempt this one.
        if new_blocks + self.pool.count_unused(cached) + admitted > self.pool.free_blocks:
            return False
        self._dequeue(sequence)
        self.pool.retain(cached, is_hit=not sequence.was_admitted)
        sequence.blocks = cached + self.pool.allocate(new_blocks)
        sequence.committed_blocks = len(cached)
        sequence.computed = len(cached) * self._block_tokens
        # One that was admitted before may find its own blocks now, which saved no work.
        if sequence.start is not None and not sequence.was_admitted:
            sequence.reused_blocks = max(sequence.reused_blocks, len(cached))
            sequence.start.cached_tokens = sequence.computed
            sequence.start.queue_ms = sequence.end_stage_ms(self._clock())
        sequence.was_admitted = True
        self.inbound.advance(sequence)
        return True

    def _is_coming(self, sequence: TokenSequence, keys: list[int], cached_blocks: int) -> bool:
        """Whether another sequence is about to put more of this prefix in the cache."""
        index = cached_blocks + _WORTH_SHARING_TOKENS // self._block_tokens
        # One that can fetch the prefix does not wait for it to be computed.
        others = self.inbound if sequence.has_source else (*self._prefilling, *self.inbound)
        return index < len(keys) and any(
            not other.awaits_kv
            and other.committed_blocks <= index
            and other.keys()[index : index + 1] == [keys[index]]
            for other in others
        )

    def _run(self, sequence: TokenSequence) -> None:
        self._running[sequence] = None
        if sequence.owed_tokens > 1:
            self._prefilling[sequence] = None

    def _demand(self, sequence: TokenSequence, cached_blocks: int) -> SchedulerLoad:
        host_blocks = len(self.host.match(sequence.reusable_keys(), cached_blocks))
        known_tokens = (cached_blocks + host_blocks) * self._block_tokens
        if sequence.awaits_kv or (sequence.is_streaming and sequence in self.inbound):
            known_tokens = len(sequence.tokens)
        elif sequence.ticket is not None:
            known_tokens = max(known_tokens, sequence.ticket.tokens)
        elif sequence.kv_source is not None:
            known_tokens = max(known_tokens, sequence.kv_source.blocks * self._block_tokens)
        tokens = max(0, len(sequence.tokens) - known_tokens)
        new_blocks = blocks_for(sequence.length, self._block_tokens) - cached_blocks
        return SchedulerLoad(tokens, attention_of(known_tokens, tokens), new_blocks)

    def _enqueue(self, sequence: TokenSequence) -> None:
        keys = sequence.reusable_keys()
        expected_blocks = 0 if sequence.was_admitted else min(sequence.expected_blocks, len(keys))
        demand = self._demand(sequence, max(len(self.pool.match(keys)), expected_blocks))
        self._waiting[sequence] = demand
        self._waiting_total = SchedulerLoad(*map(int.__add__, self._waiting_total, demand))

    def _dequeue(self, sequence: TokenSequence) -> None:
        if (demand := self._waiting.pop(sequence, None)) is not None:
            self._waiting_total = SchedulerLoad(*map(int.__sub__, self._waiting_total, demand))

    def _requeue(self, sequence: TokenSequence) -> None:
        self._free(sequence)
        if sequence.start is not None:
            del sequence.start.prompt_logprobs[:]
        self._enqueue(sequence)

    # ---- Blocks ----

    def _free(self, sequence: TokenSequence) -> None:
        sequence.rank(self.pool, self._clock())
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.committed_blocks = 0

    def _end(self, sequence: TokenSequence) -> None:
        sequence.ended = True
        del self._sequences[sequence.order_id]
        self._context_tokens -= 0 if sequence.prefill_only else sequence.length
        self._dequeue(sequence)
        self.inbound.discard(sequence)
        self._running.pop(sequence, None)
        self._prefilling.pop(sequence, None)
