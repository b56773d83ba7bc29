"""The policy against made-up devices, whose step takes 1 plus so much for each draft."""

import random

import pytest

from worker.engines.paged.speculation.policy import DraftPolicy


def speed(policy, streams, acceptance, per_draft, steps=3000):
    """Tokens a stream in the time of a plain step."""
    rng = random.Random(0)
    tokens = seconds = 0
    for _ in range(steps):
        depth = policy.depth(streams)
        step_s = (1 + per_draft * depth) * rng.uniform(0.95, 1.05)
        held = [
            next((n for n in range(depth) if rng.random() >= acceptance), depth)
            for _ in range(streams)
        ]
        if depth:
            policy.record_drafts(streams, [(depth, each) for each in held], step_s, True)
        else:
            policy.record_plain(streams, step_s)
        tokens, seconds = tokens + 1 + sum(held) / streams, seconds + step_s
    return tokens / seconds


@pytest.mark.parametrize("per_draft", [0.03, 0.3, 1])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.95])
def test_it_comes_near_the_best_fixed_depth_and_never_loses_much(acceptance, per_draft):
    best = max(
        sum(acceptance**n for n in range(depth + 1)) / (1 + per_draft * depth) for depth in range(5)
    )
    assert speed(DraftPolicy(4), 4, acceptance, per_draft) > max(0.97, 0.93 * best)


def test_it_is_off_for_a_large_batch_and_on_for_a_small_one():
    policy = DraftPolicy(4)
    speed(policy, 2, 0.7, per_draft=0.03, steps=100)
    speed(policy, 200, 0.7, per_draft=0.9, steps=100)
    assert (policy.depth(2), policy.depth(200)) in [(4, 0), (4, 1)]


def test_no_new_stream_is_taken_on_until_the_last_ones_start_is_paid_for():
    policy = DraftPolicy(4)
    policy.record_plain(1, 1)
    policy.record_drafts(1, [(4, 4)], 50, is_typical=False)
    speed(policy, 1, 1, per_draft=0.1, steps=5)
    assert not policy.takes_new_streams
    speed(policy, 1, 1, per_draft=0.1, steps=20)
    assert policy.takes_new_streams


def test_it_comes_back_on_when_drafts_begin_to_hold():
    policy = DraftPolicy(4)
    speed(policy, 1, 0, per_draft=0.2)
    assert speed(policy, 1, 0.95, per_draft=0.2, steps=200) > 1.8
