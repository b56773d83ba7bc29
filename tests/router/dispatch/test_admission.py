"""Overload, with real routers and workers in virtual time."""

import asyncio
import itertools

import numpy as np
import pytest

from prefill import role as prefill_role
from tests.support.simulated import Cluster, in_virtual_time, until
from tests.support.workers import random_prompt

_seeds = itertools.count()


async def offer(cluster, per_s, seconds, tokens=1000, max_tokens=10, **order):
    calls = []
    for _ in range(round(per_s * seconds)):
        calls.append(cluster.call(random_prompt(tokens, next(_seeds)), max_tokens, order=order))
        await asyncio.sleep(cluster.rng.expovariate(per_s))
    return [await call.done() for call in calls]


def first_token_s(calls):
    return np.array([call.times_s[0] - call.sent_s for call in calls if not call.error])


@pytest.mark.parametrize("split", ["always", "auto"])
@in_virtual_time
@pytest.mark.heavy
async def test_overload_is_refused_at_once_and_the_rest_keep_their_objective(split):
    cluster = await Cluster(split=split, slo={"ttft_ms": 600}).start("prefill", "decode")
    calls = await offer(cluster, per_s=60, seconds=12)
    refused = [call for call in calls if call.error]
    assert {(call.error.status, call.ended_s - call.sent_s) for call in refused} == {(429, 0)}
    assert cluster.computed_tokens() == 1000 * (len(calls) - len(refused))
    steady_s = first_token_s(calls[len(calls) // 2 :])
    # A worker can compute 8.3 of these prompts a second.
    assert len(steady_s) / 6 > (7.5 if split == "always" else 15)
    assert np.percentile(steady_s, 95) < 0.6
    await asyncio.sleep(2)
    assert not any(call.error for call in await offer(cluster, per_s=2, seconds=5))
    await cluster.settle()


@in_virtual_time
async def test_a_burst_is_served_late_rather_than_refused():
    cluster = await Cluster(slo={"ttft_ms": 300}).start("decode")
    for call in [cluster.call(random_prompt(1000, seed)) for seed in range(40)]:
        await call.succeeded()


@in_virtual_time
@pytest.mark.heavy
async def test_three_routers_notice_an_overload_about_as_soon_as_one():
    async def served_before_a_refusal(routers):
        cluster = await Cluster(slo={"ttft_ms": 300}).start("decode", routers=routers)
        served, turns = 0, itertools.cycle(cluster.routers)
        while not cluster.call(random_prompt(1000, served), router=next(turns)).error:
            served += 1
            await asyncio.sleep(0.06)
        return served

    assert await served_before_a_refusal(3) <= await served_before_a_refusal(1) + 3


@in_virtual_time
async def test_with_no_objective_the_queue_is_bounded_in_time():
    cluster = await Cluster().start("decode", kv_cache_tokens=1 << 20, max_sequences=512)
    calls = await offer(cluster, per_s=100, seconds=3)
    assert 9 < max(first_token_s(calls)) < 12
    assert min(call.error.retry_after_s for call in calls if call.error) >= 10


@pytest.mark.parametrize("limit", [{"kv_cache_tokens": 4096}, {"max_sequences": 3}])
@in_virtual_time
async def test_prefill_is_held_back_while_decode_is_full(limit):
    cluster = Cluster(split="always")
    await cluster.add_worker("prefill")
    await cluster.start("decode", **limit)
    await offer(cluster, per_s=1, seconds=4, max_tokens=100)
    calls = [cluster.call(random_prompt(1000, seed), 100) for seed in range(15)]
    most_prefills = 0
    while not calls[-1].ended.is_set():
        most_prefills = max(most_prefills, cluster.load("prefill-0").active_requests)
        await asyncio.sleep(0.01)
    for call in calls:
        await call.succeeded()
    assert most_prefills < len(calls) / 2
    assert sorted(calls, key=lambda call: call.times_s[0]) == calls
    assert max(call.longest_gap_s for call in calls) < 1
    await cluster.settle()


@in_virtual_time
async def test_long_prompts_held_by_several_routers_go_one_at_a_time_in_order_of_arrival():
    cluster = await Cluster(max_wait_s=60).start("decode", routers=3, max_sequences=1)
    calls = []
    for seed, router in enumerate([0, 2, 2, 1, 2, 0]):
        calls.append(cluster.call(random_prompt(8192, seed), 50, router=cluster.routers[router]))
        await asyncio.sleep(0.6)
    while not all(call.ended.is_set() for call in calls):
        assert cluster.load("decode-0").active_requests <= 1
        await asyncio.sleep(0.01)
    for call in calls:
        await call.succeeded()
    assert sorted(calls, key=lambda call: call.times_s[0]) == calls
    await cluster.settle()


@in_virtual_time
async def test_a_waiting_request_whose_client_leaves_costs_nothing():
    cluster = await Cluster().start("decode", max_sequences=1)
    running, waiting = cluster.call([50], 100), cluster.call(random_prompt(500))
    assert cluster.routers[0].dispatcher.waiting_requests == 1
    waiting.leave()
    await running.succeeded()
    await cluster.settle()
    assert cluster.computed_tokens() == 1


@in_virtual_time
async def test_a_request_that_waits_far_longer_than_forecast_is_refused():
    cluster = await Cluster(max_wait_s=3).start("decode", max_sequences=1)
    running, waiting = cluster.call([50], 5000), cluster.call([51])
    assert (await waiting.done()).error.status == 429
    assert not running.ended.is_set()


@in_virtual_time
async def test_a_busy_worker_is_passed_over_and_not_taken_for_broken(monkeypatch):
    cluster = await Cluster(split="always").start("prefill", "prefill", "decode")
    monkeypatch.setattr(prefill_role, "MAX_QUEUED_TOKENS", 0)
    call = await cluster.call(random_prompt(100)).succeeded()
    assert (call.trace.prefill_worker, call.trace.migrations) == (None, 0)
    cluster.kill("decode-2")
    await asyncio.sleep(0.1)
    assert (await cluster.call(random_prompt(100)).done()).error.status == 429
    monkeypatch.undo()
    await cluster.call(random_prompt(100)).succeeded()
    await cluster.settle()


@in_virtual_time
async def test_an_order_that_a_worker_rejects_is_a_400_and_is_not_tried_elsewhere():
    cluster = await Cluster(split="always").start("prefill", "decode", "decode")
    call = await cluster.call([50, 9999]).done()
    assert (call.error.status, call.trace.migrations) == (400, 0)
    assert cluster.routers[0].dispatcher.fleet.ready_workers == 3
    await cluster.settle()


@pytest.mark.parametrize("slo", [None, {"ttft_ms": 1000}])
@pytest.mark.parametrize("quiet_order", [{"tenant": "quiet"}, {"tenant": "loud", "priority": 1}])
@in_virtual_time
@pytest.mark.heavy
async def test_a_flood_leaves_another_tenant_or_a_higher_priority_its_latency(quiet_order, slo):
    cluster = await Cluster(slo=slo).start("prefill", "decode", "decode")
    alone = await offer(cluster, per_s=1, seconds=20, **quiet_order)
    flood = cluster.spawn(offer(cluster, per_s=70, seconds=14, tenant="loud"))
    await asyncio.sleep(2)
    beside = await offer(cluster, per_s=2, seconds=10, **quiet_order)
    assert not any(call.error for call in beside)
    quiet_s, flooded_s = (np.percentile(first_token_s(each), 95) for each in (alone, beside))
    assert flooded_s < 2 * quiet_s
    assert any(call.error for call in await flood)


@pytest.mark.parametrize("split", ["always", "never"])
@pytest.mark.parametrize("limit", [{"max_sequences": 8}, {"kv_cache_tokens": 32_768}])
@in_virtual_time
async def test_a_tenants_long_replies_leave_room_for_another(limit, split):
    cluster = await Cluster(split=split, tenants=("loud", "quiet")).start(
        "prefill", "decode", **limit
    )
    alone = await offer(cluster, per_s=0.5, seconds=20, tokens=900, tenant="quiet")
    for seed in range(25):
        cluster.call(random_prompt(3000, seed), 250, order={"tenant": "loud"})
    await asyncio.sleep(3)
    beside = await offer(cluster, per_s=0.5, seconds=12, tokens=900, tenant="quiet")
    assert max(first_token_s(beside)) < 2 * max(first_token_s(alone))
    assert max(call.longest_gap_s for call in beside) < 0.2


@in_virtual_time
async def test_tenants_that_both_flood_share_by_tokens_and_not_by_requests():
    cluster = await Cluster().start("decode", kv_cache_tokens=1 << 20, max_sequences=512)
    large = [cluster.call(random_prompt(2000, n), 1, order={"tenant": "a"}) for n in range(16)]
    small = [cluster.call(random_prompt(250, n), 1, order={"tenant": "b"}) for n in range(128)]
    await until(lambda: sum(call.ended.is_set() for call in large) == 10)
    assert sum(call.ended.is_set() for call in small) == pytest.approx(80, abs=10)


@pytest.mark.parametrize("roles", [["decode"], ["prefill", "decode"]])
@in_virtual_time
async def test_a_cold_prefix_that_many_share_counts_once(roles):
    cluster = await Cluster().start(*roles)
    stem, calls = random_prompt(8000), []
    for seed in range(40):
        calls.append(cluster.call(stem + random_prompt(20, seed), 10))
        await asyncio.sleep(0.01)
    for call in calls:
        await call.succeeded()


@in_virtual_time
async def test_a_short_prompt_is_not_refused_for_a_long_one_that_it_will_pass():
    cluster = await Cluster().start("decode", kv_cache_tokens=1 << 18, max_context_tokens=1 << 18)
    cluster.call(random_prompt(100_000), 1)
    await asyncio.sleep(0.2)
    assert first_token_s([await cluster.call(random_prompt(50)).succeeded()]) < 0.2


@in_virtual_time
async def test_a_tiny_prompt_is_not_refused_where_a_large_one_is_taken():
    cluster = await Cluster().start("decode", max_sequences=8)
    for seed in range(16):
        cluster.call(random_prompt(2000, seed))
    for call in [cluster.call(random_prompt(tokens, 99)) for tokens in (10, 2000)]:
        await call.succeeded()


@in_virtual_time
async def test_overload_from_many_equal_tenants_is_refused_too():
    cluster = await Cluster(slo={"ttft_ms": 600}).start("decode")
    tenants = [cluster.spawn(offer(cluster, 1, 20, tenant=str(n))) for n in range(40)]
    calls = [call for each in tenants for call in (await each)[10:]]
    assert np.median(first_token_s(calls)) < 0.6


@in_virtual_time
async def test_one_pool_is_relieved_while_another_keeps_up():
    cluster = Cluster(slo={"ttft_ms": 1000})
    await cluster.add_worker("decode", name="short", max_context_tokens=1024)
    await cluster.start("decode", kv_cache_tokens=1 << 20, max_sequences=512)
    short = cluster.spawn(offer(cluster, per_s=10, seconds=15, tokens=100))
    long = await offer(cluster, per_s=20, seconds=15, tokens=2000)
    assert np.median(first_token_s(long[150:])) < 1
    assert not any(call.error for call in await short)


@in_virtual_time
async def test_a_large_request_is_not_starved_by_the_small_ones_of_another_router():
    cluster = await Cluster().start("decode", routers=2, kv_cache_tokens=1 << 14)
    cluster.spawn(offer(cluster, per_s=4, seconds=60, max_tokens=100))
    await asyncio.sleep(5)
    await cluster.call(random_prompt(15_000), router=cluster.routers[1]).succeeded()


@in_virtual_time
async def test_a_stream_that_is_handed_to_a_full_worker_waits_for_its_room():
    cluster = await Cluster().start("prefill", "decode", step_ms=100, max_sequences=8)
    await offer(cluster, per_s=1, seconds=10, tokens=50, max_tokens=3)
    for seed in range(8):
        cluster.call(random_prompt(50, seed), 1500)
    await asyncio.sleep(5)
    assert (await cluster.call(random_prompt(8000)).succeeded()).longest_gap_s > 120
