"""The host tier, in real routers and workers in virtual time. A wrong block gives a wrong token."""

import asyncio

from tests.support.simulated import Cluster, in_virtual_time
from tests.support.workers import random_prompt
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.host_tier import HostTier

TIERS = {"kv_cache_tokens": 4096, "host_tokens": 16_384}


async def fill(cluster, seeds):
    for seed in seeds:
        await cluster.call(random_prompt(1000, seed), 2).succeeded()


@in_virtual_time
async def test_an_evicted_prefix_comes_back_while_streams_keep_their_pace():
    cluster = await Cluster().start("decode", host_gb_per_s=1, **TIERS)
    (worker,) = cluster.workers
    await fill(cluster, range(8))
    stream = cluster.call(random_prompt(10), 100)
    await asyncio.sleep(0.1)
    computed_tokens = cluster.computed_tokens()
    again = await cluster.call(random_prompt(1000, 0)).succeeded()
    assert again.state.cached_tokens == cluster.load(worker).restored_tokens == 992
    assert cluster.computed_tokens() == computed_tokens + 8
    assert again.times_s[0] - again.sent_s > 0.1
    assert (await stream.succeeded()).longest_gap_s < 0.012
    await cluster.settle()


@in_virtual_time
async def test_the_tiers_hold_little_twice():
    cluster = await Cluster().start("decode", **TIERS)
    await fill(cluster, range(40))
    await cluster.settle()
    snapshot = next(iter(cluster.workers.values())).worker.snapshot()
    assert len({*snapshot.keys, *snapshot.host_keys}) * 16 > 0.88 * sum(TIERS.values())


@in_virtual_time
async def test_a_request_goes_to_the_worker_that_has_it_in_host_memory():
    cluster = await Cluster().start(*["decode"] * 3, **TIERS)
    firsts = [await cluster.call(random_prompt(1000, seed)).succeeded() for seed in range(24)]
    for first in firsts[:6]:
        again = await cluster.call(first.prompt).succeeded()
        assert again.trace.decode_worker == first.trace.decode_worker
        assert again.state.cached_tokens == 992
    assert sum(cluster.load(each).restored_tokens for each in cluster.workers) > 3000


@in_virtual_time
async def test_a_client_that_leaves_during_a_restore_leaves_nothing_held():
    cluster = await Cluster().start("decode", host_gb_per_s=1, **TIERS)
    await fill(cluster, range(8))
    call = cluster.call(random_prompt(1000, 0))
    await asyncio.sleep(0.05)
    call.leave()
    await cluster.settle()
    assert (await cluster.call(call.prompt).succeeded()).state.cached_tokens == 992


def test_a_large_tier_keeps_up_with_a_device_that_has_little_free():
    device = BlockPool(1000)
    tier = HostTier(device, 50_000)
    device.allocate(850)
    for prompt in range(100):
        device.commit(blocks := device.allocate(32), range(32 * prompt, 32 * prompt + 32))
        device.release(blocks)
        while save := tier.take_save():
            tier.saved(save)
    assert tier.pool.cached_blocks == 3200


def test_a_block_that_was_reused_while_it_was_copied_is_not_kept():
    device = BlockPool(2)
    tier = HostTier(device, 16)
    device.commit(blocks := device.allocate(2), [10, 11])
    device.release(blocks)
    save = tier.take_save()
    assert (save.keys, tier.take_save()) == ([11], None)
    # The same key in the same block, but the copy may have read it half written.
    device.commit(reused := device.allocate(1), [11])
    tier.saved(save)
    assert (reused, tier.pool.cached_blocks, tier.pool.used_blocks) == (save.blocks, 0, 0)
    tier.saved(tier.take_save())
    assert tier.pool.take_changes() == {10: True}
