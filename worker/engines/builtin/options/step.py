"""Sampling for a step in which some order uses an optional sampling feature."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from worker.engines.builtin.forward import Backend
from worker.engines.builtin.linear import UnquantizedLinear
from worker.engines.builtin.options.allowed import Grammars, MinP
from worker.engines.builtin.options.bias import Bias
from worker.engines.builtin.options.logprobs import score, score_prompt, wants_prompt_scores
from worker.engines.builtin.options.penalties import Penalties
from worker.engines.builtin.options.rows import Row, RowOptions, Shaper, slices
from worker.engines.builtin.sampling import LIMIT, Draws
from worker.engines.builtin.upload import upload_indices
from worker.engines.paged.runner import Chunk, Drawn


class OptionSampler:
    """Applies the logits processors, samples as usual, and computes the log probabilities."""

    def __init__(self, backend: Backend, head: UnquantizedLinear, max_sequences: int) -> None:
        self._backend = backend
        self._head = head
        vocab_size, device = len(head.weight), head.weight.device
        self._shapers: list[Shaper] = [
            Bias(),
            Penalties(max_sequences, vocab_size, device),
            Grammars(device),
            MinP(),
        ]

    def draw(self, chunks: Sequence[Chunk], hidden: Tensor, logits: Tensor) -> Drawn:
        """`logits` has a row for each chunk with `sampling`. `hidden` is read only for a chunk that
        `wants_prompt_scores`, and must then have a row for each token."""
        drawn = self._draw_tokens(chunks, logits) if len(logits) else Drawn([])
        end = 0
        for place, chunk in enumerate(chunks):
            first, end = end, end + len(chunk.tokens)
            if chunk.history is None:
                continue
            if fault := RowOptions.of(chunk.history).fault:
                drawn.faults[place] = fault
            elif wants_prompt_scores(chunk) and (
                scores := score_prompt(chunk, hidden[first:end], self._head)
            ):
                drawn.prompt_logprobs[place] = scores
        return drawn

    def _draw_tokens(self, chunks: Sequence[Chunk], logits: Tensor) -> Drawn:
        places = [place for place, chunk in enumerate(chunks) if chunk.sampling is not None]
        drawing = [chunks[place] for place in places]
        rows = []
        for number, chunk in enumerate(drawing):
            if chunk.history is None or (options := RowOptions.of(chunk.history)).fault:
                continue
            rows.append(Row(number, options, chunk.history, chunk.banned_tokens))
            if options.guide and chunk.banned_tokens:
                # Its guide decides whether the ban can hold.
                drawing[number] = dataclasses.replace(chunk, banned_tokens=())
        # A copy, as the sampler overwrites its logits and the scores need them raw.
        shaped = self._shaped(logits, rows)
        tokens = self._backend.sample(shaped, Draws.of(drawing, logits.shape[1]))
        drawn = Drawn(tokens.tolist())
        for scored in slices([row for row in rows if row.options.top_logprobs is not None]):
            numbers = upload_indices([row.number for row in scored], logits.device)
            alternatives = [row.options.top_logprobs or 0 for row in scored]
            scores = score(logits[numbers], tokens[numbers], alternatives)
            drawn.logprobs.update(zip((places[row.number] for row in scored), scores, strict=True))
        return drawn

    def _shaped(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        work = [(each, list(filter(each.wants, rows))) for each in self._shapers]
        if not any(wanting for _, wanting in work):
            return logits.clone()
        # bfloat16 would round a small penalty away. Finite, so that any token beats a masked one.
        shaped = logits.to(torch.float32, copy=True).nan_to_num_(-LIMIT, LIMIT, -LIMIT)
        for shaper, wanting in work:
            for some in slices(wanting):
                shaper.apply(shaped, some)
        return shaped
