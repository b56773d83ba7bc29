"""N-gram drafting (prompt lookup): proposes what followed the last few tokens earlier on."""

from collections.abc import Mapping

from worker.engines.paged.sequence import TokenSequence
from worker.engines.paged.speculation.drafter import Proposal

# What follows one token seldom follows it again.
_SHORTEST_MATCH_TOKENS = 2
# Bounds the search, which runs on the worker's event loop.
_WINDOW_TOKENS = 16_384


class NgramDrafter:
    def __init__(self, ngram_tokens: int) -> None:
        self._lengths = range(min(_SHORTEST_MATCH_TOKENS, ngram_tokens), ngram_tokens + 1)

    def may_guess(self, sequence: TokenSequence) -> bool:
        return bool(self._guess(sequence, 1))

    async def propose(self, depths: Mapping[TokenSequence, int]) -> Proposal:
        guesses = {each: self._guess(each, depth) for each, depth in depths.items()}
        return Proposal({each: guess for each, guess in guesses.items() if guess})

    def _guess(self, sequence: TokenSequence, depth: int) -> list[int]:
        """From the latest of the longest matches. Searching bytes needs no index to be kept."""
        tokens = sequence.tokens[-_WINDOW_TOKENS:]
        text, width = tokens.tobytes(), tokens.itemsize
        follows = 0
        for length in self._lengths:
            tail, end = text[-length * width :], len(text) - width
            while (at := text.rfind(tail, 0, end)) > 0 and at % width:
                end = at + len(tail) - 1
            if at < 0:
                break
            follows = at // width + length
        # A match near the end is a loop, which goes round again.
        return (tokens[follows : follows + depth] * depth)[:depth].tolist() if follows else []
