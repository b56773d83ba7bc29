"""A mixture of experts' step grows with its batch, and placement and the autoscaler follow."""

import asyncio
from collections import Counter
from statistics import fmean

import pytest

from decode.role import DecodeRole
from protocol.demand import Backlog, Capacity, Flow
from router.control.demand_meter import DemandMeter, PoolKind
from tests.cluster.tools.test_expert_profiles import SPARSE
from tests.router.placement.test_shared_prefix_costs import stream
from tests.support.simulated import Cluster, in_virtual_time, now_s
from tests.support.workers import random_prompt

# One stream meets it, and about 12 streams in a step do not.
TPOT_MS = 8


def tpot_ms(call):
    return 1e3 * (call.times_s[-1] - call.times_s[0]) / (len(call.times_s) - 1)


@in_virtual_time
async def test_a_stream_avoids_the_worker_that_reads_more_experts():
    cluster = Cluster()
    await cluster.start("decode", profile=SPARSE)
    await stream(cluster, [random_prompt(50, seed) for seed in range(12)], 300)
    await cluster.start("decode", routers=0, profile=SPARSE)
    # Far more context than the first worker's, but a much shorter step.
    [lone] = await stream(cluster, [random_prompt(16_000)], 300)
    call = await cluster.call(random_prompt(100), 20).succeeded()
    assert call.trace.decode_worker == lone.trace.decode_worker


@in_virtual_time
async def test_a_worker_that_misses_the_objective_for_its_batch_takes_no_more_streams():
    cluster = Cluster(slo={"tpot_ms": TPOT_MS})
    await cluster.start("decode", profile=SPARSE)
    calls = [cluster.call(random_prompt(50, seed), 600) for seed in range(24)]
    await asyncio.sleep(2)
    assert tpot_ms(calls[0]) > TPOT_MS
    late = []
    for seed in range(24, 44):
        late.append(cluster.call(random_prompt(50, seed), 20))
        await asyncio.sleep(0.1)
    assert any(call.error and call.error.code == "overloaded" for call in late)


@pytest.mark.parametrize(("workers", "is_enough"), [(2, False), (3, True)])
@pytest.mark.heavy
@in_virtual_time
async def test_the_autoscaler_asks_for_as_many_workers_as_meet_the_objective(workers, is_enough):
    cluster = Cluster()
    await cluster.start(*["decode"] * workers, profile=SPARSE)
    pools = {"decode": PoolKind("decode", 1 << 16)}
    meter, calls = DemandMeter(cluster.routers[0].dispatcher, pools, "never", now_s), []
    for seed in range(100):
        calls.append(cluster.call(random_prompt(20, seed), 400))
        await asyncio.sleep(0.1)
    demand = meter.read().pools["decode"]
    usage = DecodeRole().usage(demand.flow, demand.backlog, demand.capacity, TPOT_MS)
    assert (fmean(map(tpot_ms, calls[50:90])) < TPOT_MS) is is_enough
    assert (usage.workers < workers) is is_enough


@pytest.mark.heavy
@in_virtual_time
async def test_long_replies_do_not_gather_where_they_add_the_fewest_experts():
    cluster = Cluster()
    await cluster.start("decode", "decode", profile=SPARSE)
    calls = []
    for seed in range(60):
        calls.append(cluster.call(random_prompt(100, seed), 1200))
        await asyncio.sleep(0.01)
    streams = Counter([(await call.succeeded()).trace.decode_worker for call in calls])
    assert max(streams.values()) <= 33


def test_an_objective_that_a_lone_stream_misses_adds_no_workers():
    flow = Flow(output_tokens=10_000, context_tokens=1e7, own_context_tokens=1e7)
    capacity = Capacity(
        step_s=3e-3,
        context_token_s=1e-7,
        prefill_token_s=1e-5,
        attention_s=1e-9,
        step_tokens=2048,
        max_sequences=512,
        kv_tokens=900_000,
        experts_s=1e-2,
        expert_fraction=1 / 16,
    )

    def workers(objective_ms):
        return DecodeRole().usage(flow, Backlog(), capacity, objective_ms).workers

    # A lone stream takes 3.1 ms a token, with its context.
    assert workers(3.05) == workers(None) < workers(3.15)
