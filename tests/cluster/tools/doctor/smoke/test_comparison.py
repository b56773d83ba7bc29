from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from cluster.tools.doctor.smoke.client import CheckFailed, Reply
from cluster.tools.doctor.smoke.comparison import compare

LIKELIEST = {" w1": -0.9, " w2": -1.1, " w3": -4.0}


async def detokenize(_path, body):
    return {"prompt": f"w{body['tokens'][0]}"}


def reply(*tokens, scored=False):
    logprobs = {"token_logprobs": [-0.9] * 2, "top_logprobs": [LIKELIEST] * 2}
    return Reply(list(tokens), str(tokens), 0, {}, logprobs if scored else None)


@pytest.mark.parametrize(
    ("scored", "others", "words"),
    [
        (True, [(1, 1), (1, 2)], "1 of 2 replies equal the local ones, and 1 differed only after"),
        (True, [(1, 1), (1, 1), (1, 3)], None),
        (True, [(1, 1), (1, 1), (1, 77)], None),
        (True, [(1, 1), (1, 1), (1,)], None),
        (False, [(1, 1), (1, 3)], "1 differed, with no logprobs"),
        (False, [(1, 1), (1, 2), (1, 2)], None),
    ],
)
async def test_only_rounding_is_excused(scored, others, words):
    pairs = [(reply(1, 1, scored=scored), reply(*each)) for each in others]
    with nullcontext() if words else pytest.raises(CheckFailed, match="replies differ"):
        assert words in await compare(SimpleNamespace(ask=detokenize), "model", pairs)
