"""An order's sampling as the arguments of vLLM's `SamplingParams`."""

from typing import Any

from protocol.worker_pb2 import Sampling, WorkOrder
from worker.engines.external.sampling import is_greedy, penalties, request_seed
from worker.engines.vllm.hand_off_state import PENALISED_TOKENS

# With more than these, release 0.26 raises an exception in its core process, which ends it.
_MAX_LOGIT_BIASES = 1024
_MAX_STOP_TOKENS = 100


def refusal(sampling: Sampling) -> str | None:
    """Why the order cannot be honoured, where a feature flag is too coarse to say it."""
    if len(sampling.logit_bias) > _MAX_LOGIT_BIASES:
        return f"the vllm engine supports at most {_MAX_LOGIT_BIASES} tokens in logit_bias"
    if sampling.min_tokens and len(sampling.stop_token_ids) > _MAX_STOP_TOKENS:
        return f"the vllm engine supports at most {_MAX_STOP_TOKENS} stop_token_ids with min_tokens"
    return None


def sampling_args(
    order: WorkOrder, generated: int, max_tokens: int, *, draws_by_position: bool
) -> dict[str, Any]:
    """For a request that draws up to `max_tokens`, after the `generated` tokens of the reply."""
    sampling = order.sampling
    args: dict[str, Any] = {
        "max_tokens": max_tokens,
        "detokenize": False,
        "skip_clone": True,
        # The order lists every token that ends it, and vLLM would add the model's own.
        "ignore_eos": True,
        "stop_token_ids": list(sampling.stop_token_ids),
        "logit_bias": dict(sampling.logit_bias) or None,
        **penalties(sampling),
        **_draw(sampling, generated, draws_by_position),
    }
    if generated and (sampling.presence_penalty or sampling.frequency_penalty):
        args["extra_args"] = {PENALISED_TOKENS: generated}
    # A grammar decides for itself when it is complete.
    if sampling.stop_token_ids and not order.HasField("grammar"):
        args["min_tokens"] = min(max(sampling.min_tokens - generated, 0), max_tokens)
    if sampling.HasField("top_logprobs"):
        args["logprobs"] = sampling.top_logprobs
        if sampling.prompt_logprobs and not generated:
            args["prompt_logprobs"] = sampling.top_logprobs
    return args


def _draw(sampling: Sampling, generated: int, by_position: bool) -> dict[str, Any]:
    if is_greedy(sampling):
        return {"temperature": 0.0}
    args: dict[str, Any] = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p or 1.0,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
    }
    # vLLM's older model runner draws each seeded request apart, which slows the whole batch.
    if by_position or sampling.seeded:
        args["seed"] = request_seed(sampling.seed, 0 if by_position else generated)
    return args
