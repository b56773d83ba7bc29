import random

import pytest

from protocol.step_costs import attention_of, decode_step_s, prefill_s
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


def moe_step_s(tokens, context_tokens):
    """About Qwen3-30B-A3B on an H100, without the arithmetic of prompts."""
    return 0.002 + 0.0097 * (1 - (15 / 16) ** tokens) + context_tokens * 2e-8


def test_the_cost_of_experts_is_kept_apart_from_that_of_the_context():
    meter, rng = StepCostMeter(expert_fraction=1 / 16), random.Random(0)
    for _ in range(1000):
        streams = round(2 ** rng.uniform(0, 8))
        context = streams * rng.randrange(100, 2000)
        seconds = moe_step_s(streams, context) * rng.uniform(0.97, 1.03)
        meter.record_decode(context, seconds, streams=streams)
    for streams, context in [(1, 30_000), (8, 800), (32, 32_000), (256, 300_000)]:
        assert meter.decode_s(context, streams) == pytest.approx(moe_step_s(streams, context), 0.03)


def test_a_router_charges_a_prompt_for_the_experts_that_the_streams_leave_untouched():
    meter = StepCostMeter(expert_fraction=1 / 16)
    for streams in (1, 16):
        meter.record_decode(0, moe_step_s(streams, 0), streams=streams)
    for streams in (2, 200):
        added_s = moe_step_s(streams + 100, 0) - moe_step_s(streams, 0) + 100 * 1e-5
        meter.record_prefill(100, 0, added_s, streams)
        for _ in range(200):
            meter.record_decode(0, moe_step_s(streams, 0), streams=streams)
        costs = meter.step_costs
        assert costs.step_s == pytest.approx(moe_step_s(1, 0), 0.01)
        assert decode_step_s(costs, 0, streams) == pytest.approx(moe_step_s(streams, 0), 0.01)
        assert prefill_s(costs, 100, 0, streams, 2048) == pytest.approx(added_s, 0.01)
        assert prefill_s(costs, 300, 0, streams, 100) == pytest.approx(3 * added_s, 0.01)
