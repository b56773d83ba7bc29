"""What `/v1/cluster` makes of the control plane's word."""

import pytest

from router.control.interface import Decision, PoolTarget, Scaling
from router.control.pools import PoolStatus
from tests.support.api_stack import ApiStack


@pytest.mark.parametrize(
    ("ready", "target", "state"),
    [
        (1, None, "ready"),
        (0, None, "down"),
        (0, PoolTarget(0, 4, 0), "ready"),
        (1, PoolTarget(1, 4, 3), "ready"),
        (1, PoolTarget(2, 4, 2), "degraded"),
        (1, PoolTarget(1, 4, 3, problem="no node"), "degraded"),
        (0, PoolTarget(0, 4, 1, problem="no node"), "down"),
    ],
)
def test_a_pool_is_degraded_below_its_minimum_or_when_replicas_cannot_come(ready, target, state):
    assert PoolStatus("p", "decode", ready, target).state == state


async def test_it_shows_what_is_wanted_why_and_what_is_missing(word_model):
    async with ApiStack(word_model) as stack:
        stack.control_plane.state = Scaling(
            {"decode": PoolTarget(1, 4, 3, "KV is full", "no H200"), "router": PoolTarget(2, 2, 2)},
            [Decision(1e9, "decode", 1, 3, "KV is full")],
        )
        cluster = await (await stack.http.get("/v1/cluster")).json()
    prefill, decode = cluster["pools"]
    assert (prefill["state"], prefill["wanted_replicas"]) == ("ready", None)
    assert decode == {
        "model": "tiny",
        "name": "decode",
        "role": "decode",
        "state": "degraded",
        "starting": False,
        "ready_workers": 1,
        "min_replicas": 1,
        "max_replicas": 4,
        "wanted_replicas": 3,
        "reason": "KV is full",
        "problem": "no H200",
    }
    assert cluster["router_pool"]["state"] == "degraded"
    assert [each["to_replicas"] for each in cluster["decisions"]] == [3]
