"""The load on a pool and its workers' capacity, which routers measure for the autoscaler."""

import operator
from bisect import bisect_right
from typing import NamedTuple

import msgspec

from protocol.step_costs import added_expert_share


class Flow(NamedTuple):
    """The work per second that arrives at one router, including what the router refuses."""

    # Those that no cache has, and how many tokens they attend to.
    prompt_tokens: float = 0
    attention: float = 0
    output_tokens: float = 0
    # For each output token, the context that its step reads for it, and the part of its context
    # that it shares with no other.
    context_tokens: float = 0
    own_context_tokens: float = 0

    def plus(self, other: "Flow", share: float = 1) -> "Flow":
        if share == 1:
            return Flow(*map(operator.add, self, other))
        return Flow(*(mine + share * theirs for mine, theirs in zip(self, other, strict=True)))


class Backlog(NamedTuple):
    """Work that has been admitted and is not finished."""

    queued_tokens: float = 0
    queued_attention: float = 0
    streams: float = 0
    kv_tokens: float = 0


class Steps(NamedTuple):
    """The decode steps that a pool takes, and the time of one without its contexts and prompts."""

    per_s: float
    step_s: float


class Capacity(msgspec.Struct, frozen=True):
    """The capacity of one worker. The times are those of its `StepCosts`."""

    step_s: float
    context_token_s: float
    prefill_token_s: float
    attention_s: float
    step_tokens: int
    max_sequences: int
    kv_tokens: int
    # The time that one token's KV has lately taken to copy between workers, or 0 if none has.
    copy_token_s: float = 0
    experts_s: float = 0
    expert_fraction: float = 0

    def prompt_s(self, tokens: float, attention: float) -> float:
        token_s = self.prefill_token_s + self._step_s(self.step_tokens) / self.step_tokens
        return tokens * token_s + attention * self.attention_s

    def fewest_steps(self, flow: Flow, busy: float, tpot_ms: float | None) -> Steps:
        """With fewer steps than these, the streams would not fit the KV cache or the batch.

        A larger batch of a mixture of experts also reads more experts, so its size is limited by
        `tpot_ms` too. `busy` is how many workers the flow's contexts and prompts take.
        """
        tokens_per_s = flow.output_tokens
        per_s = max(flow.own_context_tokens / self.kv_tokens, tokens_per_s / self.max_sequences)
        if not (self.experts_s and tokens_per_s):
            return Steps(per_s, self.step_s)
        streams = tokens_per_s / per_s
        if tpot_ms is not None:
            in_time = bisect_right(
                range(1, self.max_sequences + 1),
                tpot_ms / 1e3,
                key=lambda batch: self._step_s(batch) + batch * busy / tokens_per_s,
            )
            # No number of workers meets an objective that a lone stream misses.
            streams = min(streams, in_time or streams)
        return Steps(tokens_per_s / streams, self._step_s(streams))

    def _step_s(self, tokens: float) -> float:
        return self.step_s + self.experts_s * added_expert_share(self.expert_fraction, tokens)


class Member(msgspec.Struct, frozen=True, array_like=True):
    """A ready worker of a `role: auto` pool."""

    id: str
    role: str
    requests: int


class PoolDemand(msgspec.Struct, frozen=True):
    """One pool's demand, as one router sees it."""

    # These two are its own, and add up over routers.
    flow: Flow = Flow()
    held: Backlog = Backlog()
    # The rest is what workers tell every router.
    workers: int = 0
    requests: int = 0
    backlog: Backlog = Backlog()
    capacity: Capacity | None = None
    members: tuple[Member, ...] = ()


class Demand(msgspec.Struct, frozen=True):
    pools: dict[str, PoolDemand]
    # Of one core, taken by the router's event loop.
    cpu_share: float = 0


class PoolUsage(NamedTuple):
    """How many workers some demand would keep fully busy, and what it is that fills them."""

    workers: float
    cause: str


# A queue is to be worked off within this long, on top of what keeps arriving.
CATCH_UP_S = 10


def prompt_workers(flow: Flow, backlog: Backlog, capacity: Capacity) -> float:
    queue_s = capacity.prompt_s(backlog.queued_tokens, backlog.queued_attention)
    return capacity.prompt_s(flow.prompt_tokens, flow.attention) + queue_s / CATCH_UP_S
