"""Requests that reach several routers at the same moment, in virtual time."""

import asyncio

import pytest

from protocol.stream import HEARTBEAT_S
from router.dispatch import conflicts
from tests.support.simulated import Cluster, in_virtual_time
from tests.support.workers import random_prompt
from worker import worker


async def all_but_one_busy(*roles, routers=3, **settings):
    """Every router then takes the same decode worker for the best."""
    cluster = await Cluster(**settings).start(*roles, routers=routers)
    for seed in range(roles.count("decode") - 1):
        cluster.call(random_prompt(10, seed), 400)
    await asyncio.sleep(0.2)
    return cluster


async def one_from_each_router(cluster, tokens):
    calls = [
        cluster.call(random_prompt(tokens, 100 + seed), router=router)
        for seed, router in enumerate(cluster.routers)
    ]
    return [await call.succeeded() for call in calls]


@in_virtual_time
@pytest.mark.heavy
async def test_long_prompts_from_three_routers_spread_as_if_one_had_placed_them():
    cluster = await all_but_one_busy(*["decode"] * 3)
    calls = await one_from_each_router(cluster, 3000)
    assert len({call.trace.decode_worker for call in calls}) == 3
    assert max(call.times_s[0] - call.sent_s for call in calls) < 0.4
    assert not any(call.trace.migrations for call in calls)
    await cluster.settle(within_s=10)


@in_virtual_time
async def test_a_conflict_on_a_prefill_worker_also_frees_the_decode_workers_room():
    cluster = await Cluster(split="always").start("prefill", "prefill", "decode", routers=2)
    cluster.call(random_prompt(3000), 1)
    await asyncio.sleep(0.2)
    calls = [cluster.call(random_prompt(9000, n + 1), router=cluster.routers[n]) for n in (0, 1)]
    assert len({(await call.succeeded()).trace.prefill_worker for call in calls}) == 2
    assert [call.state.conflicts for call in calls] == [0, 1]
    await cluster.settle()


@in_virtual_time
async def test_short_prompts_are_placed_once():
    cluster = await all_but_one_busy(*["decode"] * 3)
    calls = await one_from_each_router(cluster, 20)
    assert len({call.trace.decode_worker for call in calls}) == 1
    assert not any(call.state.conflicts for call in calls)


@in_virtual_time
async def test_a_long_prompt_does_not_land_on_a_short_reply_that_its_router_has_not_seen():
    cluster = await all_but_one_busy("decode", "decode", routers=2)
    short = cluster.call(random_prompt(20, 50), 4)
    long = cluster.call(random_prompt(3000, 51), 300, router=cluster.routers[1])
    assert (await short.succeeded()).longest_gap_s < 0.02
    assert (await long.succeeded()).trace.decode_worker != short.trace.decode_worker


@in_virtual_time
@pytest.mark.heavy
async def test_requests_that_count_on_a_returned_orders_prefix_are_placed_again_with_it():
    cluster = await all_but_one_busy(*["decode"] * 4, routers=2)
    computed_tokens, stem = cluster.computed_tokens(), random_prompt(4000, 50)
    cluster.call(random_prompt(4000, 51))
    calls = [
        cluster.call(stem + random_prompt(500, seed), router=cluster.routers[1])
        for seed in range(4)
    ]
    for call in calls:
        await call.succeeded()
    assert max(call.times_s[0] - call.sent_s for call in calls) < 1
    assert cluster.computed_tokens() - computed_tokens == 2 * 4000 + 4 * 500
    await cluster.settle(within_s=10)


@pytest.mark.parametrize(("routers", "expected"), [(1, 0), (2, conflicts.MOST_CONFLICTS)])
@in_virtual_time
async def test_a_request_that_always_meets_a_conflict_is_served(monkeypatch, routers, expected):
    monkeypatch.setattr(worker, "_exceeds", lambda *_: True)
    cluster = await Cluster().start("decode", routers=routers)
    # The first router hears of the second with the worker's next heartbeat.
    await asyncio.sleep(HEARTBEAT_S)
    assert (await cluster.call(random_prompt(100)).succeeded()).state.conflicts == expected
    await cluster.settle()
