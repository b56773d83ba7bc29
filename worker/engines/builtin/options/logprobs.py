"""Log probabilities under the model's own distribution: before temperature, bias or any mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from protocol.worker_pb2 import TokenLogprobs
from worker.engines.builtin.linear import UnquantizedLinear
from worker.engines.builtin.options.rows import MAX_TOP_LOGPROBS, slices
from worker.engines.builtin.upload import upload_indices
from worker.engines.paged.runner import Chunk

# What OpenAI reports for an impossible token, as JSON has no infinity.
_IMPOSSIBLE = -9999.0


def score(logits: Tensor, tokens: Tensor, alternatives: Sequence[int]) -> list[TokenLogprobs]:
    """Each row's token, and that many of its likeliest. Waits for the device."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    logprobs.nan_to_num_(nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    # Always as many, so that ties fall the same way whatever else is in the step.
    top = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]) if any(alternatives) else 0)
    chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
    return [
        TokenLogprobs(logprob=logprob, top_token_ids=ids[:count], top_logprobs=values[:count])
        for logprob, ids, values, count in zip(
            chosen.tolist(), top.indices.tolist(), top.values.tolist(), alternatives, strict=True
        )
    ]


def wants_prompt_scores(chunk: Chunk) -> bool:
    if chunk.history is None:
        return False
    order, tokens = chunk.history.order, chunk.history.tokens
    return order.sampling.prompt_logprobs and chunk.start < len(tokens) <= order.prompt_tokens


def score_prompt(chunk: Chunk, hidden: Tensor, head: UnquantizedLinear) -> list[TokenLogprobs]:
    """The prompt tokens that the chunk's rows of `hidden` predict."""
    assert chunk.history is not None
    order, tokens = chunk.history.order, chunk.history.tokens
    scores: list[TokenLogprobs] = []
    for targets in slices(tokens[chunk.start + 1 : chunk.start + 1 + len(chunk.tokens)]):
        logits = head(hidden[len(scores) : len(scores) + len(targets)])
        alternatives = [order.sampling.top_logprobs] * len(targets)
        scores += score(logits, upload_indices(list(targets), hidden.device), alternatives)
    return scores
