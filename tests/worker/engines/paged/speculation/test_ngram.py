import pytest

from tests.support.workers import make_order
from worker.engines.paged.sequence import TokenSequence
from worker.engines.paged.speculation.ngram import NgramDrafter


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 7, 7, 1, 2, 8, 8, 8, 1, 2], [8, 8, 8]),
        ([9, 1, 2, 7, 7, 7, 1, 2, 8, 9, 1, 2], [7, 7, 7]),
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3, 1], None),
        ([1], None),
        ([1, 1], None),
        # The bytes of the last two tokens are there, but across others.
        ([256, 512, 0, 9, 1, 2], None),
    ],
)
async def test_it_guesses_what_followed_the_latest_of_the_longest_matches(tokens, guess):
    sequence, drafter = TokenSequence(make_order(tokens), None, 16, 0), NgramDrafter(3)
    assert (await drafter.propose({sequence: 3})).drafts.get(sequence) == guess
    assert drafter.may_guess(sequence) == (guess is not None)
