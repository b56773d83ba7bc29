"""The load on a pool and its workers' capacity, which routers measure for the autoscaler."""

import operator
from typing import NamedTuple

import msgspec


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

    def prompt_s(self, tokens: float, attention: float) -> float:
        token_s = self.prefill_token_s + self.step_s / self.step_tokens
        return tokens * token_s + attention * self.attention_s

    def least_steps_per_s(self, flow: Flow) -> float:
        """With fewer steps than this, the streams would not fit the KV cache or the batch."""
        return max(
            flow.own_context_tokens / self.kv_tokens, flow.output_tokens / self.max_sequences
        )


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
