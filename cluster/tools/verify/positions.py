"""Compares what two models say at each position of one text."""

import codecs
import re
from dataclasses import dataclass

from cluster.tools.verify.scores import Reply, Score, bytes_of, is_same
from router.text.vocabulary import INCOMPLETE

# Stands for the token of a side whose reply is over.
END = "(end of reply)"
_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True, slots=True)
class Position:
    choice: str
    reference_choice: str
    # Where they differ: by how many nats the reference prefers its own. None if it does not say.
    margin: float | None = None
    # Of the text's token: the endpoint's, then the reference's.
    logprobs: tuple[float, float] | None = None
    # The largest difference in log probability, over that token and those that both sides list.
    distance: float = 0

    @property
    def agrees(self) -> bool:
        return is_same(self.choice, self.reference_choice)

    def is_near_tie(self, near_tie: float) -> bool:
        return not self.agrees and self.margin is not None and self.margin <= near_tie


def compare_scores(own: list[Score], reference: list[Score]) -> list[Position]:
    """As far as both have scored the same tokens."""
    positions = []
    for ours, theirs in zip(own, reference, strict=False):
        if not is_same(ours.token, theirs.token):
            break
        shared = [token for token in ours.top if token in theirs.top and INCOMPLETE not in token]
        distances = (abs(ours.top[token] - theirs.top[token]) for token in shared)
        positions.append(
            Position(
                ours.choice,
                theirs.choice,
                _margin(theirs, ours.choice),
                (ours.logprob, theirs.logprob),
                max([abs(ours.logprob - theirs.logprob), *distances]),
            )
        )
    return positions


def compare_text(text: str, reference: Reply) -> list[Position]:
    """Up to the first difference, in the reference's tokens; in words if it does not name them."""
    scores = reference.scores or [Score(w, 0, w, {}) for w in _WORD.findall(reference.text)]
    if text == reference.text:
        return [Position(each.token, each.token) for each in scores]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    starts = [0]
    for score in scores:
        piece = decoder.decode(bytes_of(score.token))
        if not text.startswith(piece, starts[-1]):
            break
        starts.append(starts[-1] + len(piece))
    at = len(starts) - 1
    expected = scores[at].token if at < len(scores) else END
    # What reads as " the" and "re" may have been drawn as " there", one position sooner.
    explanations = [
        (margin, place, token)
        for place in range(max(0, at - 1), min(at + 1, len(scores)))
        for token in scores[place].top
        if starts[place] + len(token) > starts[at]
        and text.startswith(token, starts[place])
        and (margin := _margin(scores[place], token)) is not None
    ]
    if explanations:
        margin, at, token = min(explanations)
        divergence = Position(token, scores[at].token, margin)
    else:
        word = _WORD.match(text, starts[at])
        divergence = Position(word[0] if word else END, expected)
    return [*(Position(each.token, each.token) for each in scores[:at]), divergence]


def _margin(reference: Score, token: str) -> float | None:
    if token not in reference.top:
        return None
    return max(reference.top.values()) - reference.top[token]
