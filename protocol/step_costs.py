"""Predicts step times from the `StepCosts` that workers measure and routers use for placement."""

import math

from protocol.worker_pb2 import StepCosts, WorkOrder

# A prompt that is due within this is a short one.
DUE_SOON_S = 1.0
# Two routers that send such prompts to one worker at once cost one of them 200 ms or more.
LONG_PROMPT_TOKENS = 8192
# A shorter reply is over before it has felt the whole of a prefill.
_SHORTEST_REPLY_TOKENS = 16


def assumed_step_costs() -> StepCosts:
    """An 8B model on an H100, which stands in until something is measured."""
    return StepCosts(
        step_s=7e-3,
        context_token_s=5e-8,
        prefill_token_s=2.3e-5,
        attention_s=1e-9,
        restore_token_s=5e-6,
    )


def attention_of(start: int, tokens: int) -> int:
    """The number of (query, key) pairs in the attention of the tokens from position `start` on."""
    return tokens * (2 * start + tokens) // 2


def touched_share(expert_fraction: float, tokens: float) -> float:
    """The share of a layer's experts that so many tokens touch, if each picks `expert_fraction` of
    them at random."""
    return 1 - math.pow(1 - expert_fraction, tokens)


def added_expert_share(expert_fraction: float, tokens: float) -> float:
    """The share of the experts that a step touches, beyond those of its first token."""
    if not expert_fraction or tokens <= 1:
        return 0
    return touched_share(expert_fraction, tokens) - expert_fraction


def prefill_s(
    step_costs: StepCosts, tokens: int, attention: int, streams: int, step_tokens: int
) -> float:
    """What prompt tokens add to the steps of so many streams."""
    compute_s = tokens * step_costs.prefill_token_s + attention * step_costs.attention_s
    if not step_costs.experts_s:
        return compute_s
    # Each of a long prompt's steps reads the experts again.
    full_steps, rest = divmod(tokens, step_tokens)
    return (
        compute_s
        + full_steps * added_experts_s(step_costs, streams, step_tokens)
        + added_experts_s(step_costs, streams, rest)
    )


def decode_step_s(step_costs: StepCosts, context_tokens: int, streams: int) -> float:
    reading_s = context_tokens * step_costs.context_token_s
    return step_costs.step_s + reading_s + added_experts_s(step_costs, 0, streams)


def added_experts_s(step_costs: StepCosts, tokens: int, more_tokens: int) -> float:
    """The time of reading the experts that `more_tokens` add to a step of `tokens`."""
    if not (experts_s := step_costs.experts_s):
        return 0
    fraction = step_costs.expert_fraction
    after = added_expert_share(fraction, tokens + more_tokens)
    return experts_s * (after - added_expert_share(fraction, tokens))


def pause_share(order: WorkOrder) -> float:
    """The least fraction of a pause that is added to a request's TPOT. It is largest for a short
    reply."""
    return 0 if order.prefill_only else 1 / max(order.sampling.max_tokens, _SHORTEST_REPLY_TOKENS)
