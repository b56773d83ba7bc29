"""The planner's engine: orders that are cancelled in a stride, and shared prefixes."""

import asyncio
import random

import msgspec
import pytest

from cluster.config.profiles import format_profile, read_profile
from cluster.tools.plan.fast_forward import FastForwardEngine
from cluster.tools.plan.replay import replay
from cluster.tools.simulation.members import SimulatedWorker
from cluster.tools.simulation.network import Network
from cluster.tools.simulation.virtual_time import simulate
from cluster.tools.traffic.request import Request
from tests.cluster.tools.plan.test_replay import layout
from tests.support.workers import make_order


async def started_engine(**pool):
    (spec,) = layout(pool=pool).pools()
    engine = SimulatedWorker(
        "worker", spec, FastForwardEngine, Network(50), random.Random(0)
    ).engine
    reports = []
    await engine.start(reports.append)
    return engine, reports


def test_a_cancelled_order_gets_no_more_tokens():
    async def streams_after_cancel(at_s):
        engine, reports = await started_engine()
        kept, cancelled = (make_order([token] * 20, max_tokens=200) for token in (1, 2))
        engine.submit(kept)
        engine.submit(cancelled)
        await asyncio.sleep(at_s)
        engine.cancel(cancelled.order_id)
        reports.clear()
        await asyncio.sleep(1)
        return {token[0] for each in reports for token in each.tokens}, {kept.order_id}

    for at_ms in range(100, 420, 2):
        streams, expected = simulate(streams_after_cancel(at_ms / 1e3))
        assert streams == expected, at_ms


def test_the_blocks_of_a_cancelled_order_go_to_a_waiting_one_within_steps():
    async def wait_after_cancel_ms():
        engine, reports = await started_engine(kv_cache_tokens=16_384)
        small, large, waiting = (
            make_order([token] * tokens, max_tokens=900)
            for token, tokens in enumerate((20, 10_000, 10_000))
        )
        engine.submit(small)
        engine.submit(large)
        await asyncio.sleep(1)
        engine.submit(waiting)
        await asyncio.sleep(0.1)
        engine.cancel(large.order_id)
        await asyncio.sleep(2)
        starts = {start.order_id: start for each in reports for start in each.starts}
        return starts[waiting.order_id].queue_ms - 100

    assert 0 < simulate(wait_after_cancel_ms()) < 30


@pytest.mark.parametrize(("shares_prefixes", "readings"), [(False, 32), (True, 2)])
def test_a_profile_says_whether_a_shared_prefix_is_read_once(tmp_path, shares_prefixes, readings):
    shipped, path = read_profile("llama-3.1-8b-h100"), tmp_path / "own.json"
    own = msgspec.structs.replace(shipped, format=2, shares_prefixes=shares_prefixes)
    path.write_text(format_profile(own))
    requests = [Request(0, ((0, 4096), (1 + each, 8)), 4104, 400) for each in range(32)]
    outcomes = replay(layout(sim={"profile": str(path)}), requests)
    reading_s = (readings * 4096 + 32 * 208) * own.context_token_ns / 1e9
    expected_s = dict(own.decode_ms)[32] / 1e3 + reading_s
    assert outcomes[-1].tpot_s == pytest.approx(expected_s, rel=0.03)
