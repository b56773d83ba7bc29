"""Measures a model on the held-out prompts, with the figures of `baton verify`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cluster.tools.quantize.progress import with_progress
from cluster.tools.quantize.samples import HeldOut
from cluster.tools.verify.positions import compare_scores
from cluster.tools.verify.scores import LEAST_LOGPROB, TOP_TOKENS, Score
from cluster.tools.verify.tally import Figures, Tally
from protocol.errors import SetupError

# Bounds the memory for log probabilities in float32.
_CHUNK_TOKENS = 256


def score_prompts(model: Any, prompts: Sequence[HeldOut], name: str) -> list[Score]:
    """Scores are kept, so that the original and the quantised model need not both be in memory."""
    prompts_shown = with_progress(f"Measuring the {name} model", prompts)
    return [score for prompt in prompts_shown for score in _scores(model, prompt, name)]


def compare(quantized: list[Score], original: list[Score], near_tie: float) -> Figures:
    tally = Tally(near_tie)
    tally.add(compare_scores(quantized, original))
    figures = tally.figures()
    assert figures is not None
    return figures


def _scores(model: Any, prompt: HeldOut, name: str) -> Iterator[Score]:
    """Both models have one tokeniser, so a token goes by its id."""
    ids = torch.tensor(prompt.token_ids, device=model.device)
    with torch.no_grad():
        logits = model(input_ids=ids[None], use_cache=False).logits[0, prompt.start - 1 : -1]
    tokens = ids[prompt.start :].to(logits.device)
    for at in range(0, len(tokens), _CHUNK_TOKENS):
        rows, expected = logits[at : at + _CHUNK_TOKENS], tokens[at : at + _CHUNK_TOKENS]
        logprobs = rows.log_softmax(-1, dtype=torch.float32).clamp(min=LEAST_LOGPROB)
        if logprobs.isnan().any():
            raise SetupError(f"the {name} model computes NaN on these prompts")
        listed = torch.cat([logprobs.topk(TOP_TOKENS).indices, expected[:, None]], dim=1)
        for row, values in zip(listed.tolist(), logprobs.gather(1, listed).tolist(), strict=True):
            names = list(map(str, row))
            yield Score(names[-1], values[-1], names[0], dict(zip(names, values, strict=True)))
