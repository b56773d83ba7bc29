"""Drafts tokens with a small model, which samples with the request's seed to raise acceptance."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from worker.engines.paged.runner import NO_ADAPTER, Chunk, DraftModel, pending_token
from worker.engines.paged.sequence import TokenSequence
from worker.engines.paged.speculation.drafter import Proposal

# After a step in which every draft held, the model has two tokens to take in.
_USUAL_LAG_TOKENS = 2


@dataclass(slots=True)
class _Progress:
    """The draft model has the KV of the first `computed` tokens, and then that of `guesses`."""

    blocks: list[int]
    computed: int = 0
    guesses: list[int] = field(default_factory=list)


class ModelDrafter:
    """The draft model's KV is not transferred from prefill, so it computes a stream's context
    before its first draft."""

    def __init__(self, model: DraftModel, target_vocab_size: int, step_tokens: int) -> None:
        self._model = model
        self._target_vocab_size = target_vocab_size
        self._step_tokens = step_tokens
        self._progress: WeakKeyDictionary[TokenSequence, _Progress] = WeakKeyDictionary()

    def may_guess(self, sequence: TokenSequence) -> bool:
        return True

    async def propose(self, depths: Mapping[TokenSequence, int]) -> Proposal:
        if not (first := self._catch_up(list(depths))):
            return Proposal({})
        guessing = [each for each, chunk in first.items() if chunk.sampling is not None]
        rounds, members = [list(first.values())], [guessing]
        for depth in range(1, max((depths[each] for each in guessing), default=0)):
            going_on = [(n, each) for n, each in enumerate(members[-1]) if depths[each] > depth]
            rounds.append(
                [_chunk(s, [pending_token(n)], len(s.tokens) + depth - 1) for n, s in going_on]
            )
            members.append([each for _, each in going_on])
        # Each round takes its tokens from the last on the device, so all are queued at once.
        results = await asyncio.gather(*map(self._model.run, rounds))
        drafts: dict[TokenSequence, list[int]] = {each: [] for each in guessing}
        for sequences, drawn in zip(members, results, strict=True):
            for sequence, token in zip(sequences, drawn.tokens, strict=True):
                drafts[sequence].append(token)
        for sequence, tokens in drafts.items():
            self._progress[sequence].guesses = tokens[:-1]
            # Models of one family pad their vocabularies to different sizes.
            tokens[:] = [min(token, self._target_vocab_size - 1) for token in tokens]
        lag_tokens = sum(len(chunk.tokens) for chunk in first.values())
        return Proposal(drafts, is_typical=lag_tokens <= 2 * _USUAL_LAG_TOKENS * len(depths))

    def _catch_up(self, sequences: list[TokenSequence]) -> dict[TokenSequence, Chunk]:
        """One step's worth of what the model has not seen. Those least behind go first."""
        lags = {each: len(each.tokens) - self._review(each).computed for each in sequences}
        chunks, budget_tokens = {}, self._step_tokens
        for sequence in sorted(lags, key=lags.__getitem__):
            if not budget_tokens:
                break
            progress = self._progress[sequence]
            tokens = sequence.tokens[progress.computed : progress.computed + budget_tokens]
            known = [min(token, self._model.vocab_size - 1) for token in tokens]
            chunks[sequence] = chunk = _chunk(sequence, known, progress.computed)
            if len(tokens) < lags[sequence]:
                chunk.sampling = None
            progress.computed += len(tokens)
            budget_tokens -= len(tokens)
        return chunks

    def _review(self, sequence: TokenSequence) -> _Progress:
        """Counts the accepted draft tokens as computed. A sequence that was preempted has other
        blocks."""
        progress = self._progress.get(sequence)
        if progress is None or progress.blocks is not sequence.blocks:
            progress = self._progress[sequence] = _Progress(sequence.blocks)
        for guess, token in zip(
            progress.guesses, sequence.tokens[progress.computed : -1], strict=False
        ):
            if guess != token:
                break
            progress.computed += 1
        progress.guesses = []
        return progress


def _chunk(sequence: TokenSequence, tokens: Sequence[int], start: int) -> Chunk:
    chunk = sequence.last_chunk(tokens, start)
    chunk.adapter_slot = NO_ADAPTER
    return chunk
