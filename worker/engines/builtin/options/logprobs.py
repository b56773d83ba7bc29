"""Log probabilities under the model's own distribution: before temperature, bias or any mask.

`score` defines them in plain PyTorch; `cuda/logprobs.py` computes the same ones.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from protocol.worker_pb2 import TokenLogprobs
from worker.engines.builtin.linear import UnquantizedLinear
from worker.engines.builtin.options.rows import MAX_TOP_LOGPROBS, slices
from worker.engines.builtin.upload import upload
from worker.engines.paged.runner import Chunk

# What OpenAI reports for an impossible token, as JSON has no infinity.
IMPOSSIBLE = -9999.0
# A row's scores as they leave the device, in 32-bit words. Only the alternatives that were asked
# for are written.
SCORE = np.dtype(
    [
        ("logprob", "<f4"),
        ("top_logprobs", "<f4", MAX_TOP_LOGPROBS),
        ("top_token_ids", "<i4", MAX_TOP_LOGPROBS),
    ]
)
# Has the signature of `score`.
Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


def score(logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
    """A `SCORE` for each row of `wanted`, which holds a row of host `logits` and a number of
    alternatives. `tokens` has a token for each row of `logits`."""
    scores = np.zeros(len(wanted), SCORE)
    for each, (row, count) in zip(scores, wanted.tolist(), strict=True):
        logprobs = logits[row].log_softmax(0, dtype=torch.float32)
        logprobs.nan_to_num_(nan=IMPOSSIBLE).clamp_(min=IMPOSSIBLE)
        each["logprob"] = logprobs[int(tokens[row])].item()
        if count:
            # Always as many, so that ties fall the same way however many are asked for.
            top = logprobs.topk(min(MAX_TOP_LOGPROBS, len(logprobs)))
            each["top_logprobs"][:count] = top.values[:count].numpy()
            each["top_token_ids"][:count] = top.indices[:count].numpy()
    return torch.from_numpy(scores.view(np.int32)).view(len(wanted), -1)


class PendingScores:
    """Log probabilities on their way to the host. Making them does not wait for the device."""

    def __init__(
        self, scorer: Scorer, logits: Tensor, tokens: Tensor, wanted: Sequence[tuple[int, int]]
    ) -> None:
        """`wanted` is as `score` takes it."""
        rows = np.array(wanted, np.int32)
        self._counts = rows[:, 1] = rows[:, 1].clip(max=logits.shape[1])
        scores = scorer(logits, tokens, upload(torch.from_numpy(rows), logits.device))
        self._scores = scores.to("cpu", non_blocking=True)

    def read(self) -> list[TokenLogprobs]:
        """Call it once the step is done."""
        scores, most = self._scores.numpy().view(SCORE)[:, 0], self._counts.max()
        return [
            TokenLogprobs(logprob=logprob, top_token_ids=ids[:count], top_logprobs=values[:count])
            for logprob, ids, values, count in zip(
                scores["logprob"].tolist(),
                scores["top_token_ids"][:, :most].tolist(),
                scores["top_logprobs"][:, :most].tolist(),
                self._counts.tolist(),
                strict=True,
            )
        ]


def wants_prompt_scores(chunk: Chunk) -> bool:
    if chunk.history is None:
        return False
    order, tokens = chunk.history.order, chunk.history.tokens
    return chunk.start < len(tokens) <= order.prompt_tokens and order.sampling.prompt_logprobs


def score_prompt(
    scorer: Scorer, chunk: Chunk, hidden: Tensor, head: UnquantizedLinear
) -> list[PendingScores]:
    """The prompt tokens that the chunk's rows of `hidden` predict."""
    assert chunk.history is not None
    order, tokens = chunk.history.order, chunk.history.tokens
    parts, end = [], 0
    for targets in slices(tokens[chunk.start + 1 : chunk.start + 1 + len(chunk.tokens)]):
        first, end = end, end + len(targets)
        ids = upload(torch.tensor(list(targets), dtype=torch.int32), hidden.device)
        wanted = [(row, order.sampling.top_logprobs) for row in range(len(targets))]
        parts.append(PendingScores(scorer, head(hidden[first:end]), ids, wanted))
    return parts
