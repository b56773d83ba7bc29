"""The parts of an order's sampling that every library needs in the same form."""

from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_intdigest

from protocol.worker_pb2 import Sampling, TokenLogprobs

# Dividing logits by less than this overflows, and the draw is as good as greedy anyway.
_MIN_TEMPERATURE = 1e-5


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1


def request_seed(seed: int, drawn_before: int) -> int:
    """Where each request restarts its seed's stream, a continuation must not repeat the seed.

    The libraries keep seeds in a signed tensor.
    """
    return xxh3_64_intdigest(drawn_before.to_bytes(8, "little"), seed=seed) >> 1


def penalties(sampling: Sampling) -> dict[str, float]:
    """Those that are set, under the names that the libraries share with the OpenAI API."""
    names = ("presence_penalty", "frequency_penalty", "repetition_penalty")
    return {name: value for name in names if (value := getattr(sampling, name))}


def token_logprobs(entry: Mapping[int, Any], token: int, sampling: Sampling) -> TokenLogprobs:
    """`entry` has the likeliest tokens, and maybe the drawn one besides."""
    ranked = sorted(entry, key=lambda each: -entry[each].logprob)
    top = ranked[: sampling.top_logprobs]
    return TokenLogprobs(
        # Where it is left out the draw was greedy, and it tied with the likeliest.
        logprob=entry[token if token in entry else ranked[0]].logprob,
        top_token_ids=top,
        top_logprobs=[entry[each].logprob for each in top],
    )
