"""A draining worker hands its cached prefixes to its peers."""

import asyncio

import pytest

from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from protocol.transfer_pb2 import AdoptRequest
from tests.support.simulated import BLOCK_TOKENS, Cluster, in_virtual_time, now_s, until
from tests.support.workers import WorkerClient, make_order, random_prompt, start_worker, worker_spec
from worker import draining
from worker.engines.paged import handover
from worker.engines.paged.block_pool import BlockPool


@pytest.mark.parametrize("transport", ["nixl", "grpc"])
async def test_a_peer_serves_a_handed_over_prefix_as_if_it_had_computed_it(word_model, transport):
    spec = worker_spec(word_model, "decode", transfer={"transport": transport})
    other_layout = worker_spec(word_model, "decode", transfer={"transport": "grpc"}, block_tokens=8)
    servers = [await start_worker(each) for each in (spec, spec, other_layout)]
    leaving, staying, unlike = clients = [WorkerClient(each) for each in servers]

    async def find_peers():
        return [each.address for each in servers]

    try:
        prompts = [random_prompt(200, seed) for seed in range(3)]
        replies = [(await leaving.run(make_order(each))).tokens for each in prompts]
        await draining.drain(servers[0].worker, find_peers=find_peers)
        assert [each.transport for each in staying.load.transfers] == [transport]
        for prompt, reply in zip(prompts, replies, strict=True):
            outcome = await staying.run(make_order(prompt))
            assert (outcome.starts[0].cached_tokens, outcome.tokens) == (192, reply)
        assert staying.cached_keys == leaving.cached_keys
        assert not unlike.load.cached_blocks
        for client in clients:
            await client.wait_until_idle()
    finally:
        for each in (*clients, *servers):
            await each.close()


def cached_blocks(cluster, worker_id, prompt):
    pool = cluster.workers[worker_id].engine._scheduler.pool
    return len(pool.match(block_keys(prompt, BLOCK_TOKENS, root_key())))


async def serve(cluster, *prompts, **order):
    for prompt in prompts:
        await cluster.call(prompt, 1, order=order).succeeded()


@in_virtual_time
async def test_a_small_peer_gets_the_retained_prefix_and_the_one_that_came_back():
    cluster = await Cluster().start("decode")
    retained, returned, *others = (random_prompt(161, seed) for seed in range(6))
    await serve(cluster, retained, retentions=[pb.Retention(duration_s=300, share=0.5)])
    await serve(cluster, returned, returned, *others)
    peer = await cluster.add_worker("decode", kv_cache_tokens=35 * BLOCK_TOKENS)
    await cluster.drain("decode-0")
    found = [cached_blocks(cluster, peer, each) for each in (retained, returned, *others)]
    assert found == [10, 10, 0, 0, 5, 10]
    await serve(cluster, *(random_prompt(161, seed) for seed in range(10, 30)))
    assert [cached_blocks(cluster, peer, each) for each in (retained, returned)] == [10, 0]
    await cluster.settle()


@in_virtual_time
async def test_a_peer_keeps_its_own_prefixes_if_they_are_worth_more():
    cluster = await Cluster().start("decode", kv_cache_tokens=20 * BLOCK_TOKENS)
    own, offered = random_prompt(289, 0), random_prompt(161, 1)
    await serve(cluster, own, retentions=[pb.Retention(duration_s=300, share=1)])
    leaving = await cluster.add_worker("decode")
    session = cluster.workers[leaving].worker.open_session(lambda _: None)
    session.handle(pb.Command(start=make_order(offered, max_tokens=1)))
    await cluster.drain(leaving)
    assert [cached_blocks(cluster, "decode-0", each) for each in (own, offered)] == [18, 2]


@in_virtual_time
async def test_a_handover_takes_no_retention_away_from_the_peers_own_prefixes():
    cluster = await Cluster().start("decode", kv_cache_tokens=60 * BLOCK_TOKENS)
    own, offered = random_prompt(161, 0), random_prompt(161, 1)
    retentions = [pb.Retention(duration_s=3600, share=0.25)]
    await serve(cluster, own, retentions=retentions)
    leaving = await cluster.add_worker("decode")
    session = cluster.workers[leaving].worker.open_session(lambda _: None)
    order = make_order(offered, max_tokens=1)
    order.retentions.extend(retentions)
    session.handle(pb.Command(start=order))
    await cluster.drain(leaving)
    await serve(cluster, *(random_prompt(161, seed) for seed in range(10, 40)))
    assert [cached_blocks(cluster, "decode-0", each) for each in (own, offered)] == [10, 5]


@in_virtual_time
async def test_an_offer_does_not_make_a_peer_walk_its_whole_cache():
    pool, visited = BlockPool(100), []
    for key in range(100):
        pool.commit(blocks := pool.allocate(1), [key])
        pool.release(blocks)

    class WatchedRuns(list):
        def __iter__(self):
            return (visited.append(run) or run for run in super().__iter__())

    pool.evictable.runs = WatchedRuns(pool.evictable.runs)
    reply = await handover.Handover(pool, None, lambda: None).adopt(AdoptRequest(lifetime=9))
    assert reply.has_room
    assert len(visited) < 5


@in_virtual_time
async def test_conversations_are_spread_over_the_peers_and_each_stays_in_one_piece():
    cluster = await Cluster().start("decode")
    prompts = [random_prompt(161, seed) for seed in range(4)]
    longer = [each + random_prompt(32) for each in prompts]
    await serve(cluster, *prompts, *longer)
    peers = [await cluster.add_worker("decode") for _ in range(2)]
    await cluster.drain("decode-0")
    for prompt in longer:
        assert sorted(cached_blocks(cluster, peer, prompt) for peer in peers) == [0, 12]
    assert [cluster.load(peer).cached_blocks for peer in peers] == [24, 24]
    await cluster.settle()
    call = await cluster.call(longer[0]).succeeded()
    assert (call.state.cached_tokens, call.trace.transferred_tokens) == (192, 0)


@in_virtual_time
async def test_workers_that_stop_together_give_each_other_nothing():
    cluster = await Cluster(policy="round_robin").start("decode", "decode")
    await serve(cluster, *(random_prompt(161, seed) for seed in range(4)))
    members = list(cluster.workers.values())
    await asyncio.gather(*(each.drain() for each in members))
    assert [each.worker.load().received_bytes for each in members] == [0, 0]


@pytest.mark.parametrize("fault", ["slow link", "frozen peer", "killed"])
@in_virtual_time
async def test_a_copy_that_does_not_end_holds_up_no_drain_and_leaves_nothing_behind(fault):
    cluster = await Cluster(link_gb_per_s=1e-8).start("decode")
    await serve(cluster, prompt := random_prompt(400))
    peer = await cluster.add_worker("decode")
    drained = cluster.spawn(cluster.drain("decode-0"))
    await until(lambda: cluster.load(peer).used_blocks)
    began_s = now_s()
    thaw = cluster.freeze(peer) if fault == "frozen peer" else lambda: None
    if fault == "killed":
        cluster.kill("decode-0")
    await drained
    assert now_s() - began_s < handover.GIVE_UP_S + 0.1
    thaw()
    await cluster.settle(within_s=600)
    assert (await cluster.call(prompt).succeeded()).state.cached_tokens == 0
