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


def prefill_s(step_costs: StepCosts, tokens: int, attention: int) -> float:
    compute_s = tokens * step_costs.prefill_token_s + attention * step_costs.attention_s
    if experts_s := step_costs.untouched_experts_s:
        return compute_s + experts_s * touched_share(step_costs.expert_fraction, tokens)
    return compute_s


def decode_step_s(step_costs: StepCosts, context_tokens: int) -> float:
    return step_costs.step_s + context_tokens * step_costs.context_token_s


def pause_share(order: WorkOrder) -> float:
    """The least fraction of a pause that is added to a request's TPOT. It is largest for a short
    reply."""
    return 0 if order.prefill_only else 1 / max(order.sampling.max_tokens, _SHORTEST_REPLY_TOKENS)
