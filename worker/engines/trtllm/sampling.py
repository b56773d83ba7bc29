"""An order's sampling as the library's `SamplingParams`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from protocol.worker_pb2 import Grammar, WorkOrder
from worker.engines.external.sampling import is_greedy, penalties, request_seed

# Far below any logit, yet finite in float16.
_BANNED_BIAS = -3e4
# The highest that a tenant can have. Priorities near it stay distinct in the library's float32.
_HALFWAY_PRIORITY = 1000


@dataclass(frozen=True)
class RequestPhase:
    """One request to the library. Most orders take just one."""

    inputs: list[int]
    max_tokens: int
    # How many tokens of the reply were drawn before this request draws its first.
    drawn_before: int
    ban_stops: bool = False
    # The library's DisaggregatedParams, for either side of a hand-off.
    hand_off: Any = None


def sampling_params(
    api: Any, order: WorkOrder, phase: RequestPhase, vocab_size: int, lark: str
) -> Any:
    """New for each request, as the library mutates it. `lark` replaces the order's grammar."""
    sampling = order.sampling
    stops = list(sampling.stop_token_ids)
    generated = len(phase.inputs) - order.prompt_tokens
    values: dict[str, Any] = {
        "max_tokens": phase.max_tokens,
        "detokenize": False,
        # Left unset, the library would add the model's own end-of-sequence tokens.
        "end_id": stops[0] if stops else 0,
        "ignore_eos": not stops,
        "stop_token_ids": stops[1:] or None,
        "include_stop_str_in_output": True,
        "return_perf_metrics": phase.hand_off is not None,
    }
    if stops and sampling.min_tokens > generated:
        values["min_tokens"] = min(sampling.min_tokens - generated, phase.max_tokens)
    values |= _draw(order, phase, vocab_size) | _penalties(order)
    if sampling.HasField("top_logprobs"):
        # 1.2 reads 0 as none at all.
        values["logprobs"] = max(sampling.top_logprobs, 1)
    bias = dict(sampling.logit_bias) | dict.fromkeys(stops if phase.ban_stops else (), _BANNED_BIAS)
    if bias:
        values["embedding_bias"] = _bias_tensor(bias, vocab_size)
    if order.HasField("grammar"):
        values["guided_decoding"] = _guide(api, order.grammar, lark)
    return api.SamplingParams(**values)


def library_priority(order: WorkOrder) -> float:
    """The library takes 0 to 1, and serves the highest first. The order's can be any integer."""
    return 0.5 + 0.5 * order.priority / (abs(order.priority) + _HALFWAY_PRIORITY)


def _draw(order: WorkOrder, phase: RequestPhase, vocab_size: int) -> dict[str, Any]:
    sampling = order.sampling
    if is_greedy(sampling):
        return {"temperature": 0.0, "top_k": 1}
    # A seed takes the sampler's slow path. A guided reply needs one, as it may be drawn again.
    needs_seed = sampling.seeded or order.HasField("grammar")
    return {
        "temperature": sampling.temperature,
        # The library reads 0 as greedy.
        "top_p": sampling.top_p or 1.0,
        "top_k": sampling.top_k if sampling.top_k < vocab_size else 0,
        "min_p": sampling.min_p or None,
        "seed": request_seed(sampling.seed, phase.drawn_before) if needs_seed else None,
    }


def _penalties(order: WorkOrder) -> dict[str, Any]:
    values = penalties(order.sampling)
    # This also keeps the counts of a resumed stream, whose reply so far is part of the input.
    return values | {"prompt_ignore_length": order.prompt_tokens} if values else {}


def _bias_tensor(bias: Mapping[int, float], vocab_size: int) -> Any:
    import torch  # the library has imported it already

    tensor = torch.zeros(vocab_size, dtype=torch.float32)
    tensor[list(bias)] = torch.tensor(list(bias.values()), dtype=torch.float32)
    return tensor


def _guide(api: Any, grammar: Grammar, lark: str) -> Any:
    if lark:
        return api.GuidedDecodingParams(grammar=lark)
    match grammar.WhichOneof("kind"):
        case "json_schema":
            return api.GuidedDecodingParams(json=grammar.json_schema)
        case "regex":
            return api.GuidedDecodingParams(regex=grammar.regex)
    return api.GuidedDecodingParams(json_object=True)
