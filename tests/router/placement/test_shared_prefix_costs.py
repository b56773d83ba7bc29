"""Workers that read a shared prefix once say so, and placement and the autoscaler follow."""

import asyncio

import msgspec
import pytest

from cluster.config.profiles import read_profile
from router.control.demand_meter import DemandMeter, PoolKind
from tests.support.simulated import Cluster, in_virtual_time, now_s, until
from tests.support.workers import random_prompt

READS_EACH = read_profile("llama-3.1-8b-h100")
READS_ONCE = msgspec.structs.replace(READS_EACH, format=2, shares_prefixes=True)
PREFIX = random_prompt(4096)


async def stream(cluster, prompts, max_tokens):
    calls = [cluster.call(prompt, max_tokens) for prompt in prompts]
    await until(lambda: all(call.state.generated for call in calls))
    await asyncio.sleep(0.1)
    return calls


async def with_a_group(cluster, profile, max_tokens=60):
    """Adds a worker, whose 32 streams share `PREFIX`."""
    await cluster.start("decode", profile=profile)
    prompts = [PREFIX + random_prompt(10, seed) for seed in range(32)]
    calls = await stream(cluster, prompts, max_tokens)
    return calls[0].trace.decode_worker


@in_virtual_time
async def test_a_worker_reports_what_it_does_not_read_until_it_is_idle():
    cluster = Cluster()
    load = cluster.load(worker := await with_a_group(cluster, READS_ONCE))
    assert load.unread_tokens == 30 * len(PREFIX)
    # The whole contexts would take 6 ms more.
    assert load.token_gap_s < 0.009
    await cluster.settle(within_s=10)
    cluster.call(random_prompt(2000))
    for _ in range(20):
        await asyncio.sleep(0.002)
        assert cluster.load(worker).unread_tokens == 0
    await cluster.settle(within_s=10)


@pytest.mark.parametrize(("profile", "joins"), [(READS_ONCE, True), (READS_EACH, False)])
@pytest.mark.heavy
@in_virtual_time
async def test_a_stream_joins_a_large_group_only_where_that_is_cheap(profile, joins):
    cluster = Cluster()
    grouped = await with_a_group(cluster, profile, 1000)
    await cluster.start("decode", routers=0, profile=profile)
    # The other worker gets fewer streams and less context, but it reads all of that context.
    for seed in range(100, 108):
        [other] = await stream(cluster, [random_prompt(4000, seed)], 1000)
        assert other.trace.decode_worker != grouped
    [call] = await stream(cluster, [PREFIX + random_prompt(10, 99)], 1000)
    assert (call.trace.decode_worker == grouped) is joins


@in_virtual_time
async def test_the_autoscaler_is_told_only_of_the_context_that_is_read():
    cluster = Cluster()
    await with_a_group(cluster, READS_ONCE)
    pools = {"decode": PoolKind("decode", 1 << 16)}
    meter = DemandMeter(cluster.routers[0].dispatcher, pools, "never", now_s)
    await cluster.call(PREFIX + random_prompt(10, 99), 20).succeeded()
    flow = meter.read().pools["decode"].flow
    assert flow.context_tokens / flow.output_tokens == pytest.approx(len(PREFIX) / 16 + 20, abs=2)
