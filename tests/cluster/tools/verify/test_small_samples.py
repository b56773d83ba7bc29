"""What a few tokens can and cannot show."""

import pytest

from cluster.tools.verify.positions import Position
from cluster.tools.verify.tally import Tally
from cluster.tools.verify.thresholds import TOLERANCES, small_sample_note

# As FP8's rounding scatters them. Their mean makes the perplexity 5% higher.
SCATTERED = [0.25, -0.35]


def figures_of(differences, wrong_tokens=0):
    tally = Tally(near_tie=0)
    tally.add(
        Position("b" if at < wrong_tokens else "a", "a", 3, (-2 + each, -2), abs(each))
        for at, each in enumerate(differences)
    )
    return tally.figures()


def test_chance_does_not_fail_18_tokens_but_the_same_figures_fail_504():
    few, many = figures_of(SCATTERED * 9, 1), figures_of(SCATTERED * 252, 28)
    assert few.perplexity_change == pytest.approx(many.perplexity_change)
    assert few.standard_error == pytest.approx(0.3 / 17**0.5)
    assert TOLERANCES["fp8"].breaches(few) == []
    assert "18 of the 500 tokens" in small_sample_note(few)
    assert len(TOLERANCES["fp8"].breaches(many)) == 2
    assert small_sample_note(many) is None


@pytest.mark.parametrize("shift", [-0.5, 0.5])
def test_a_gross_difference_fails_even_18_tokens(shift):
    figures = figures_of([each + shift for each in SCATTERED * 9], wrong_tokens=4)
    agreement, perplexity = TOLERANCES["fp8"].breaches(figures)
    assert "4 of 18 tokens" in agreement
    assert "perplexity change" in perplexity


def test_one_wrong_token_fails_where_all_must_agree():
    assert len(TOLERANCES["exact"].breaches(figures_of([0], wrong_tokens=1))) == 1


@pytest.mark.asyncio(loop_scope="package")
async def test_the_report_says_which_sample_is_too_small(stack, baton_verify, report):
    long_prompt = ["the open land " * 100]
    found = await report(stack.url, stack.url, rows=long_prompt)
    assert [each.split(":")[0] for each in found["notes"]] == ["Replies"]
    result = await baton_verify(stack.url, stack.url)
    assert "Note: Prompts: the sample is too small to judge" in result.stdout
