"""What counts as agreement, a near-tie and a breach."""

import pytest

from cluster.tools.verify.positions import END, compare_scores, compare_text
from cluster.tools.verify.scores import Reply, Score
from cluster.tools.verify.tally import Tally
from cluster.tools.verify.thresholds import TOLERANCES

EXACT = TOLERANCES["exact"]
HALF_OF_E_ACUTE = r"bytes:\xc3"


def score(token, top, choice=None):
    return Score(token, top.get(token, min(top.values())), choice or max(top, key=top.get), top)


def breaches(own, reference):
    tally = Tally(EXACT.near_tie)
    # Twice, since one token alone says nothing about perplexity.
    tally.add(compare_scores([own] * 2, [reference] * 2))
    return " ".join(EXACT.breaches(tally.figures()))


@pytest.mark.parametrize(
    ("own", "reference", "breach"),
    [
        ({"a": -1, "b": -1.00002}, {"b": -1, "a": -1.00002}, None),
        ({"a": -1, "b": -1.0002}, {"b": -1, "a": -1.0002}, "--min-agreement"),
        # The endpoint's own word for a tie does not count, nor does a bound.
        ({"a": -1, "b": -1}, {"b": -1, "a": -2}, "--min-agreement"),
        ({"a": -1, "b": -1}, {"b": -1, "c": -1}, "--min-agreement"),
        # Sampling would differ, though the greedy token and its probability do not.
        ({"a": -0.001, "b": -8}, {"a": -0.001, "b": -9}, "--max-distance"),
        ({"a": -1}, {"a": -1.5}, "--max-perplexity-change"),
        ({"a": -9999}, {"a": -1}, "--max-perplexity-change"),
    ],
)
def test_exact_tolerates_only_a_tie_that_the_reference_confirms(own, reference, breach):
    found = breaches(score("a", own, "a"), score("a", reference))
    assert breach in found if breach else not found


def test_a_drawn_token_counts_even_if_the_endpoints_scores_are_right():
    top = {"a": -1, "b": -2}
    assert "--min-agreement" in breaches(score("b", top, "b"), score("b", top))


def test_part_of_a_character_may_be_spelled_as_a_replacement():
    assert not breaches(
        score("\ufffd", {"\ufffd": -1}), score(HALF_OF_E_ACUTE, {HALF_OF_E_ACUTE: -1})
    )
    assert not compare_scores(
        [score(r"bytes:\xc4", {"a": -1})], [score(HALF_OF_E_ACUTE, {"a": -1})]
    )


@pytest.mark.parametrize(
    ("text", "agreed", "divergence"),
    [
        ("é the end", 4, None),
        ("é a start", 2, (" a", " the", 2)),
        ("é there", 2, (" there", " the", 0.5)),
        ("é the moon", 3, (" moon", " end", None)),
        ("é the", 3, (END, " end", None)),
        ("é the end of", 4, (" of", END, None)),
    ],
)
def test_a_text_is_laid_along_the_references_tokens(text, agreed, divergence):
    tops = {HALF_OF_E_ACUTE: -1}, {r"bytes:\xa9": -1}, {" the": -1, " there": -1.5, " a": -3}
    scores = [score(next(iter(top)), top) for top in (*tops, {" end": -1})]
    positions = compare_text(text, Reply("é the end", 4, scores))
    assert all(each.agrees for each in positions[:agreed])
    rest = [(each.choice, each.reference_choice, each.margin) for each in positions[agreed:]]
    assert (len(positions) - len(rest), rest) == (agreed, [divergence] if divergence else [])
