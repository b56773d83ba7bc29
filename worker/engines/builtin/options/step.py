"""Sampling for a step in which some order uses an optional sampling feature."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from worker.engines.builtin.forward import Backend, Network
from worker.engines.builtin.options import logprobs, shaping
from worker.engines.builtin.options.allowed import GrammarMasks, cut_by_min_p
from worker.engines.builtin.options.bias import add_bias
from worker.engines.builtin.options.logprobs import PendingScores, score_prompt, wants_prompt_scores
from worker.engines.builtin.options.penalties import TokenCounts
from worker.engines.builtin.options.rows import NO_PENALTY, Row, RowOptions
from worker.engines.builtin.sampling import Draws
from worker.engines.paged.runner import Chunk, Drawn


@dataclass(slots=True)
class OptionStep:
    chunks: Sequence[Chunk]
    # The chunks that have `sampling`: their places in the step, and what the sampler is given.
    places: list[int]
    drawing: list[Chunk]
    # Those of them that have options.
    rows: list[Row]
    # Waits for the masks of the rows that have a grammar, if any has.
    masks: Callable[[], Tensor] | None
    waited_s: float = 0


@dataclass(slots=True)
class PendingDraws:
    """A step's results while the device still computes them."""

    tokens: Tensor
    scores: PendingScores | None = None
    scored_places: Sequence[int] = ()
    prompt_scores: dict[int, list[PendingScores]] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)

    def read(self, tokens: list[int]) -> Drawn:
        """Call it once the step is done."""
        scores = self.scores.read() if self.scores else []
        prompts = {
            place: [each for part in parts for each in part.read()]
            for place, parts in self.prompt_scores.items()
        }
        by_place = dict(zip(self.scored_places, scores, strict=True))
        return Drawn(tokens, by_place, prompts, self.faults)


class OptionSampler:
    """Applies the logits processors, samples as usual, and computes the log probabilities."""

    def __init__(self, backend: Backend, network: Network, max_sequences: int) -> None:
        self._backend = backend
        self._head = head = network.weights.head
        self._drawn = network.drawn
        vocab_size, device = len(head.weight), head.weight.device
        self._counts = TokenCounts(max_sequences, vocab_size, device)
        self._masks = GrammarMasks(vocab_size, device)
        self._no_masks = self._counts.table.new_empty(1, 1)
        self._shape, self._score = shaping.shape, logprobs.score
        if device.type == "cuda":
            # CPU builds of torch come without Triton.
            from worker.engines.builtin.cuda.logprobs import score
            from worker.engines.builtin.cuda.shaping import shape

            self._shape, self._score = shape, score

    def begin(
        self, chunks: Sequence[Chunk], previous_tokens: Callable[[], list[int]]
    ) -> OptionStep:
        """Call it before the forward pass is queued, as it starts on the grammars' masks."""
        places = [place for place, chunk in enumerate(chunks) if chunk.sampling is not None]
        drawing = [chunks[place] for place in places]
        rows = []
        for number, chunk in enumerate(drawing):
            if chunk.history is None or (options := RowOptions.of(chunk.history)).fault:
                continue
            position, banned = chunk.start + len(chunk.tokens), chunk.banned_tokens
            rows.append(Row(number, options, chunk.history, position, chunk.tokens[-1], banned))
            if options.guide and banned:
                # Its guide decides whether the ban can hold.
                drawing[number] = dataclasses.replace(chunk, banned_tokens=())
        guided = [row for row in rows if row.options.guide]
        masks = self._masks.start(guided, previous_tokens) if guided else None
        return OptionStep(chunks, places, drawing, rows, masks)

    def draw(self, step: OptionStep, hidden: Tensor, logits: Tensor) -> PendingDraws:
        """Queue the draws on the device. It waits only for the grammars' masks.

        `logits` has a row for each chunk with `sampling`. `hidden` is read only for a chunk that
        `wants_prompt_scores`, and must then have a row for each token.
        """
        pending = self._draw_tokens(step, logits) if len(logits) else PendingDraws(self._drawn[:0])
        end = 0
        for place, chunk in enumerate(step.chunks):
            first, end = end, end + len(chunk.tokens)
            if chunk.history is None:
                continue
            if fault := RowOptions.of(chunk.history).fault:
                pending.faults[place] = fault
            elif wants_prompt_scores(chunk) and (
                parts := score_prompt(self._score, chunk, hidden[first:end], self._head)
            ):
                pending.prompt_scores[place] = parts
        return pending

    def _draw_tokens(self, step: OptionStep, logits: Tensor) -> PendingDraws:
        # These come before the wait for the masks, so that there is less to do after it.
        draws = Draws.of(step.drawing, logits.shape[1])
        wanted = [
            (row.number, top) for row in step.rows if (top := row.options.top_logprobs) is not None
        ]
        tokens = self._backend.sample(self._shaped(step, logits), draws)
        scores = PendingScores(self._score, logits, tokens, wanted) if wanted else None
        return PendingDraws(tokens, scores, [step.places[number] for number, _ in wanted])

    def _shaped(self, step: OptionStep, logits: Tensor) -> Tensor:
        """Always a copy, as the sampler overwrites its logits and the scores need them raw."""
        biased = [row for row in step.rows if len(row.options.bias_tokens)]
        penalized = [row for row in step.rows if row.options.penalty != NO_PENALTY]
        with_min_p = [row for row in step.rows if row.options.min_p_gap is not None]
        if not (biased or penalized or step.masks or with_min_p):
            return logits.clone()
        if biased:
            logits = shaping.finite_copy(logits)
            add_bias(logits, biased)
        shapes, masks = shaping.unshaped(len(logits)), self._no_masks
        if penalized:
            self._counts.describe(penalized, shapes)
        if step.masks:
            guided = [row.number for row in step.rows if row.options.guide]
            shapes["mask"][guided] = np.arange(len(guided))
            began_s = time.perf_counter()
            masks = step.masks()
            step.waited_s = time.perf_counter() - began_s
        shaped = self._shape(
            logits, shaping.Shaping(shapes, self._counts.table, masks, self._drawn)
        )
        if with_min_p:
            cut_by_min_p(shaped, with_min_p)
        return shaped
