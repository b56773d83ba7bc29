"""Routers know a conversation that comes back after it was evicted."""

from router.fleet.evicted_prefixes import EvictedPrefixes
from tests.support.simulated import BLOCK_TOKENS, Cluster, in_virtual_time
from tests.support.workers import random_prompt


@in_virtual_time
async def test_any_router_tells_the_worker_how_much_of_a_prompt_was_seen_before():
    cluster = await Cluster().start("decode", "decode", routers=2, kv_cache_tokens=1024)
    first_turn = random_prompt(20 * BLOCK_TOKENS + 1)
    first = await cluster.call(first_turn, 1).succeeded()
    for seed in range(1, 13):
        await cluster.call(random_prompt(len(first_turn), seed), 1).succeeded()
    await cluster.settle()
    second_turn = first_turn + random_prompt(100)
    second = await cluster.call(second_turn, 1, router=cluster.routers[1]).succeeded()
    assert second.state.cached_tokens == 0
    assert [each.state.template.reused_blocks for each in (first, second)] == [0, 20]


def test_it_forgets_after_a_few_turnovers_of_the_caches():
    evicted, keys = EvictedPrefixes(), range(80)
    evicted.total_blocks = 1000
    evicted.add(keys[::-1])
    found = []
    for start in range(100, 4500, 400):
        evicted.add(range(start, start + 400))
        found.append(evicted.reused_blocks(keys, cached_blocks=3))
    assert (found[4], found[-1]) == (80, 3)
