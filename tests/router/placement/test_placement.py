"""Where requests go, with real routers and workers in virtual time."""

import asyncio
from collections import Counter

import pytest

from tests.support.simulated import Cluster, in_virtual_time, now_s, undisturbed, until
from tests.support.workers import make_order, random_prompt

# `sim` moves 8 bytes a block, so this is about what an 8B model has of a link of 0.1 GB/s.
SLOW_LINK = {"link_gb_per_s": 4e-7}


async def stream_of(cluster, prompts, per_s, max_tokens=20):
    calls = []
    for number, prompt in enumerate(prompts):
        router = cluster.routers[number % len(cluster.routers)]
        calls.append(cluster.call(prompt, max_tokens, router=router))
        await asyncio.sleep(1 / per_s)
    return [await call.succeeded() for call in calls]


def spread(calls, role="decode"):
    return Counter(getattr(call.trace, f"{role}_worker") for call in calls)


@in_virtual_time
async def test_a_later_turn_stays_where_its_history_is():
    cluster = await Cluster().start("prefill", *["decode"] * 4)
    for seed in range(5):
        first = await cluster.call(random_prompt(1000, seed), 40).succeeded()
        history = first.prompt + first.state.generated
        later = await cluster.call(history + random_prompt(20)).succeeded()
        assert later.trace.decode_worker == first.trace.decode_worker
        assert (later.trace.prefill_worker, later.trace.transferred_tokens) == (None, 0)
        assert later.state.cached_tokens == 1024
    await cluster.settle()


@in_virtual_time
async def test_a_burst_with_one_prefix_computes_it_once():
    cluster = await Cluster(split="never").start(*["decode"] * 4)
    stem = random_prompt(4000)
    calls = [cluster.call(stem + random_prompt(10, seed)) for seed in range(8)]
    for call in calls:
        await call.succeeded()
    assert cluster.computed_tokens() < 1.2 * len(stem)


@pytest.mark.parametrize("routers", [1, 3])
@in_virtual_time
async def test_one_system_prompt_makes_no_hot_spot(routers):
    cluster = await Cluster().start(*["decode"] * 4, routers=routers)
    stem = random_prompt(2000)
    prompts = [stem + random_prompt(200, seed) for seed in range(200)]
    calls = await stream_of(cluster, prompts, per_s=60, max_tokens=40)
    assert max(spread(calls).values()) < 1.3 * len(calls) / 4
    assert cluster.computed_tokens() <= 200 * len(calls) + (routers + 1) * len(stem)


@in_virtual_time
async def test_a_faster_pool_gets_more_prompts_and_a_slower_one_its_share():
    cluster = Cluster(split="always")
    fast = await cluster.add_worker("prefill", name="fast", prefill_tokens_per_s=30_000)
    slow = await cluster.add_worker("prefill", name="slow")
    await cluster.start("decode")
    calls = await stream_of(cluster, [random_prompt(1000, n) for n in range(150)], per_s=25)
    counts = spread(calls, "prefill")
    assert counts[fast] > 2 * counts[slow] > 0


@in_virtual_time
async def test_pools_get_requests_by_length_and_an_open_reply_moves_when_it_must():
    cluster = Cluster()
    short = await cluster.add_worker("decode", name="short", max_context_tokens=1200)
    long = await cluster.add_worker("decode", name="long", max_context_tokens=1300)
    await cluster.start()
    for tokens, max_tokens, expected in [(100, 20, short), (1190, 20, long), (100, 1101, long)]:
        call = await cluster.call(random_prompt(tokens), max_tokens).succeeded()
        assert call.trace.decode_worker == expected
    prompt = random_prompt(50)
    whole = undisturbed(prompt, make_order(prompt, max_tokens=1250).sampling)
    call = await cluster.call(prompt, 0, expected=whole).succeeded()
    assert (call.trace.decode_worker, call.trace.migrations) == (long, 1)
    assert (await cluster.call(random_prompt(1290)).done()).error.code == "context_length_exceeded"


@in_virtual_time
async def test_a_worker_with_free_blocks_is_preferred_to_a_full_one_with_the_prefix():
    cluster = await Cluster(split="never").start("decode", "decode", kv_cache_tokens=2048)
    stem = random_prompt(400)
    first = cluster.call(stem + random_prompt(1400), 100)
    await until(lambda: first.times_s)
    second = await cluster.call(stem + random_prompt(300)).succeeded()
    assert second.trace.decode_worker != first.trace.decode_worker


@pytest.mark.parametrize("policy", ["round_robin", "least_loaded"])
@in_virtual_time
async def test_the_baselines_ignore_the_caches(policy):
    cluster = await Cluster(policy=policy, split="never").start(*["decode"] * 3)
    calls = await stream_of(cluster, [random_prompt(1000)] * 3, per_s=5, max_tokens=200)
    assert len(spread(calls)) == 3
    assert cluster.computed_tokens() == 3000


@in_virtual_time
async def test_auto_splits_a_long_prompt_and_not_a_short_one():
    cluster = await Cluster().start("prefill", "decode")
    stream = cluster.call(random_prompt(10), 400)
    await until(lambda: stream.times_s)
    long = await cluster.call(random_prompt(8000)).succeeded()
    short = await cluster.call(random_prompt(30)).succeeded()
    assert (long.trace.prefill_worker, short.trace.prefill_worker) == ("prefill-0", None)
    assert (await stream.succeeded()).longest_gap_s < 0.02


@in_virtual_time
async def test_auto_prefills_locally_what_the_prefill_pool_has_no_time_for():
    cluster = await Cluster(slo={"ttft_ms": 500}).start("prefill", *["decode"] * 3)
    calls = await stream_of(cluster, [random_prompt(1000, n) for n in range(100)], per_s=18)
    assert min(spread(calls, "prefill")[each] for each in ("prefill-0", None)) > 20
    assert max(call.times_s[0] - call.sent_s for call in calls) < 0.5


@in_virtual_time
async def test_auto_leaves_a_slow_link_and_tries_it_again_later():
    cluster = await Cluster(**SLOW_LINK).start("prefill", "decode")
    calls = await stream_of(cluster, [random_prompt(2000, n) for n in range(40)], per_s=0.1)
    split = [call.trace.prefill_worker is not None for call in calls]
    assert split[:8] == [True] + [False] * 7
    assert 1 < sum(split) < 6


@pytest.mark.parametrize("split", ["auto", "always"])
@in_virtual_time
@pytest.mark.heavy
async def test_a_prefill_worker_on_a_slow_link_takes_no_work_from_one_on_a_fast_link(split):
    async def served_by_the_near_one(*others):
        cluster = Cluster(split=split)
        near, copy = await cluster.add_worker("prefill"), cluster.network.copy

        async def copy_slowly_unless_near(holder, reader, size_bytes):
            await asyncio.sleep(0 if holder == near else size_bytes / 500)
            await copy(holder, reader, size_bytes)

        cluster.network.copy = copy_slowly_unless_near
        await cluster.start("decode", *others)
        calls = await stream_of(cluster, [random_prompt(2000, n) for n in range(60)], 2.5, 200)
        return spread(calls[15:], "prefill")[near]

    assert await served_by_the_near_one("prefill") >= 0.9 * await served_by_the_near_one() > 15


@in_virtual_time
async def test_with_no_prefill_worker_decode_workers_do_it_all():
    cluster = await Cluster(split="always").start("decode")
    call = await cluster.call(random_prompt(3000)).succeeded()
    assert (call.trace.prefill_worker, call.trace.decode_worker) == (None, "decode-0")


@in_virtual_time
async def test_a_prefill_worker_fetches_a_history_from_the_decode_worker():
    cluster = await Cluster(split="always").start("prefill", "decode")
    first = await cluster.call(random_prompt(100), 1000).succeeded()
    later = await cluster.call(first.prompt + first.state.generated + random_prompt(50)).succeeded()
    assert later.state.cached_tokens == 1088
    assert cluster.computed_tokens() == 100 + 1150 - 1088
    await cluster.settle()


@pytest.mark.parametrize(("link", "fetches"), [({}, True), (SLOW_LINK, False)])
@in_virtual_time
async def test_a_prefix_is_fetched_from_a_busy_peer_if_that_is_sooner(link, fetches):
    cluster = await Cluster(split="never", **link).start("decode", "decode")
    # The first round shows the router how fast the link is.
    for seed in range(2):
        stem = random_prompt(2000, seed)
        await cluster.call(stem).succeeded()
        busy = cluster.call(stem + random_prompt(9000, seed))
        await asyncio.sleep(0.1)
        call = await cluster.call(stem + random_prompt(10)).succeeded()
        assert call.trace.decode_worker != (await busy.succeeded()).trace.decode_worker
    assert call.state.cached_tokens == call.trace.transferred_tokens == (2000 if fetches else 0)
    await cluster.settle()


@in_virtual_time
async def test_finished_chunks_move_while_later_ones_compute():
    # The whole prompt takes 0.5 s to move, and 0.96 s to compute.
    cluster = await Cluster(split="always", link_gb_per_s=8e-6).start("prefill", "decode")
    call = await cluster.call(random_prompt(8000)).succeeded()
    assert call.trace.transferred_tokens == 8000
    assert call.times_s[1] - call.times_s[0] < 0.06
    assert cluster.load("decode-1").computed_prompt_tokens == 0
    await cluster.settle()


@in_virtual_time
async def test_a_short_prompt_passes_a_long_one_which_does_not_starve():
    cluster = await Cluster().start("decode")
    long = cluster.call(random_prompt(10_000), 1)
    await asyncio.sleep(0.1)
    # They alone would keep the worker busy.
    shorts = await stream_of(cluster, [random_prompt(500, n) for n in range(200)], 17, max_tokens=1)
    assert shorts[0].ended_s - shorts[0].sent_s < 0.15
    assert (await long.succeeded()).ended_s < shorts[-50].sent_s


@in_virtual_time
async def test_a_router_sees_the_load_and_the_caches_that_another_has_made():
    cluster = await Cluster(split="always").start("prefill", "prefill", "decode", "decode")
    stem = random_prompt(1000)
    first = await cluster.call(stem).succeeded()
    second = cluster.add_router()
    began_s = now_s()
    await until(lambda: len(second.dispatcher.workers) == 4)
    assert now_s() - began_s < 0.01
    later = await cluster.call([*stem, 40], router=second).succeeded()
    assert (later.trace.prefill_worker, later.state.cached_tokens) == (
        first.trace.prefill_worker,
        992,
    )
    await asyncio.sleep(0.1)
    calls = [cluster.call(random_prompt(5000, 1))]
    await asyncio.sleep(0.06)
    calls.append(cluster.call(random_prompt(5000, 2), router=second))
    for call in calls:
        await call.succeeded()
    assert len(spread(calls)) == len(spread(calls, "prefill")) == 2


@in_virtual_time
async def test_a_pool_too_large_to_search_still_finds_the_prefix():
    cluster = await Cluster().start(*["decode"] * 60, kv_cache_tokens=4096)
    firsts = await stream_of(cluster, [random_prompt(500, n) for n in range(10)], per_s=100)
    for first in firsts:
        later = await cluster.call([*first.prompt, 40]).succeeded()
        assert later.trace.decode_worker == first.trace.decode_worker


@in_virtual_time
async def test_a_prompt_that_is_late_anywhere_does_not_make_streams_late_too():
    cluster = await Cluster(slo={"ttft_ms": 2500, "tpot_ms": 15}).start("prefill", "decode")
    stream = cluster.call(random_prompt(10), 1000)
    await asyncio.sleep(0.1)
    calls = [cluster.call(random_prompt(15_000, seed), 2) for seed in range(4)]
    for call in calls:
        await call.succeeded()
    assert all(call.trace.prefill_worker for call in calls)
    assert (await stream.succeeded()).longest_gap_s < 0.015
