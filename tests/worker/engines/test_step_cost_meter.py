import random

import pytest

from protocol.step_costs import attention_of
from worker.engines.step_cost_meter import StepCostMeter


def feed(meter, rng, steps, slowness):
    for _ in range(steps):
        context, tokens, start = rng.randrange(200_000), rng.randrange(4096), rng.randrange(50_000)
        attention, noise = attention_of(start, tokens), slowness * rng.uniform(0.95, 1.05)
        meter.record_decode(context, (0.02 + context * 1e-7) * noise)
        meter.record_prefill(tokens, attention, (tokens * 1e-4 + attention * 8e-9) * noise)


def test_it_finds_each_cost_and_follows_a_change():
    meter, rng = StepCostMeter(), random.Random(0)
    for steps, slowness in ((300, 1), (3000, 2)):
        feed(meter, rng, steps, slowness)
        step_costs = meter.step_costs
        found = [
            step_costs.step_s,
            step_costs.context_token_s,
            step_costs.prefill_token_s,
            step_costs.attention_s,
        ]
        assert found == pytest.approx([each * slowness for each in (0.02, 1e-7, 1e-4, 8e-9)], 0.05)


def test_a_step_that_was_frozen_hardly_moves_it():
    meter = StepCostMeter()
    feed(meter, random.Random(0), 300, 1)
    meter.record_decode(1000, 60)
    assert meter.decode_s(1000) == pytest.approx(0.02, rel=0.1)


def test_the_token_gap_includes_the_prefill_between_tokens():
    meter = StepCostMeter()
    meter.record_decode(0, 0.01)
    for step in range(1000):
        meter.record_gap(0, 0.01 + (0.05 if step % 10 == 5 else 0))
    assert meter.token_gap_s(0) == pytest.approx(0.015, rel=0.02)
