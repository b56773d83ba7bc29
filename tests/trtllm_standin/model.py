"""A model whose whole KV is one number, and the library's sampler with its gaps."""

import math
import random
from collections import Counter
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from tests.trtllm_standin.params import Logprob, SamplingParams12

# Few enough that replies repeat tokens, and so feel penalties.
ALPHABET = range(300, 332)
GUIDED_TOKENS = 6
_OTHER_LOGIT = -20.0


def advance(state: int, tokens: Sequence[int]) -> int:
    for token in tokens:
        state = xxh3_64_intdigest(token.to_bytes(4, "little"), seed=state)
    return state


def logits(state: int, params: SamplingParams12) -> dict[int, float]:
    rng = random.Random(state)
    scores = {token: rng.gauss(0, 1) for token in ALPHABET}
    if (bias := params.embedding_bias) is not None:
        for token in bias.nonzero().flatten().tolist():
            scores[token] = scores.get(token, _OTHER_LOGIT) + float(bias[token])
    return scores


def greedy_reply(prompt: Sequence[int], count: int) -> list[int]:
    """What a test should expect, with no executor or adapter in between."""
    reply: list[int] = []
    state = advance(0, prompt)
    for _ in range(count):
        scores = logits(state, SamplingParams12())
        reply.append(max(scores, key=scores.__getitem__))
        state = advance(state, reply[-1:])
    return reply


def penalise(scores: dict[int, float], tokens: Sequence[int], params: SamplingParams12) -> None:
    counts = Counter(tokens[params.prompt_ignore_length or 0 :])
    for token in scores.keys() & set(tokens):
        scores[token] *= (params.repetition_penalty or 1) ** (-1 if scores[token] > 0 else 1)
        if count := counts[token]:
            scores[token] -= (params.presence_penalty or 0) + count * (
                params.frequency_penalty or 0
            )


def guided_token(params: SamplingParams12, generated: int) -> int:
    """Every grammar has one sentence, which starts where its request's prompt ends."""
    if generated == GUIDED_TOKENS:
        return params.end_id
    return ALPHABET[xxh3_64_intdigest(f"{params.guided_decoding}{generated}".encode()) % 32]


def within_min_p(scores: dict[int, float], params: SamplingParams12) -> dict[int, float]:
    if not params.min_p:
        return scores
    least = max(scores.values()) + math.log(params.min_p) * (params.temperature or 1)
    return {token: score for token, score in scores.items() if score >= least}


def draw(scores: dict[int, float], params: SamplingParams12, rng: random.Random) -> int:
    ranked = sorted(scores, key=lambda token: -scores[token])
    if params.params_imply_greedy_decoding(
        temperature=params.temperature, top_p=params.top_p, top_k=params.top_k
    ):
        return ranked[0]
    ranked = ranked[: params.top_k or None]
    top, temperature = scores[ranked[0]], params.temperature or 1
    weights = [math.exp((scores[token] - top) / temperature) for token in ranked]
    kept = next(
        count
        for count in range(1, len(ranked) + 1)
        if sum(weights[:count]) >= (params.top_p or 1) * sum(weights)
    )
    return rng.choices(ranked[:kept], weights[:kept])[0]


def logprobs(scores: dict[int, float], count: int, drawn: int | None) -> dict[int, Logprob]:
    total = math.log(sum(math.exp(score) for score in scores.values()))
    ranked = sorted(scores, key=lambda token: -scores[token])
    return {
        token: Logprob(scores[token] - total, rank + 1)
        for rank, token in enumerate(ranked)
        if rank < count or token == drawn
    }
