"""The order in which a pool evicts: what it learns, what clients ask for, and what always holds."""

import random

import pytest

from protocol.worker_pb2 import Retention
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.eviction.lifetimes import BlockKind, Lifetimes, kinds_of


def serve(pool, keys, keep=None, tenant="", now_s=0):
    """One request, as the scheduler takes it through the pool. Returns the blocks that it found."""
    found = pool.match(keys)
    pool.retain(found, is_hit=True)
    new = pool.allocate(len(keys) - len(found))
    pool.commit(new, keys[len(found) :])
    pool.rank(keys, kinds_of(len(keys), len(keys), len(found)))
    if keep:
        pool.keep(tenant, keys, keep, now_s)
    pool.release(found + new)
    return len(found)


def prefix(name, blocks=4):
    return [(name, at) for at in range(blocks)]


def flood(pool):
    """Four times the pool, in prompts that never come back."""
    for _ in range(pool.total_blocks):
        serve(pool, prefix(object()))


def conversations(seed, chances, count=1500):
    """`chances` are those of coming back after the first turn, and after a later one."""
    rng, turns = random.Random(seed), []
    for number in range(count):
        at, blocks = number, 4
        turns.append((at, prefix((seed, number), blocks)))
        while rng.random() < chances[blocks > 4] and blocks < 16:
            at, blocks = at + rng.expovariate(1 / 40), blocks + 1
            turns.append((at, prefix((seed, number), blocks)))
    return [keys for _, keys in sorted(turns)]


def hits(requests, pool=None):
    pool = pool or BlockPool(256)
    return sum(serve(pool, keys) for keys in requests)


@pytest.mark.parametrize(("chances", "least_ratio"), [((0.1, 0.9), 1.05), ((0.9, 0), 0.99)])
def test_it_beats_lru_if_conversations_keep_coming_back_and_equals_it_if_not(
    chances, least_ratio, monkeypatch
):
    requests = conversations(0, chances)
    learnt = hits(requests)
    monkeypatch.setattr(Lifetimes, "current", lambda _: [1] * len(BlockKind))
    assert learnt > least_ratio * hits(requests)


def test_the_lifetimes_follow_a_change_of_traffic():
    pool = BlockPool(256)
    hits(conversations(0, (0.1, 0.9)), pool)
    before = pool.evictable.lifetimes.current()
    hits(conversations(1, (0.9, 0)), pool)
    after = pool.evictable.lifetimes.current()
    assert before[BlockKind.REUSED] > 2 * before[BlockKind.NEW]
    assert after[BlockKind.REUSED] < after[BlockKind.NEW] / 2


def test_hits_that_come_at_once_are_no_reason_to_keep_a_block_longer():
    pool = BlockPool(64)
    for number in range(200):
        for _ in range(3):
            serve(pool, prefix(number))
    assert pool.evictable.lifetimes.current() == Lifetimes().current()


def test_a_prefix_that_moved_away_goes_first_but_for_the_part_that_others_follow():
    pool, shared = BlockPool(100), prefix("system", 2)
    serve(pool, shared + prefix("stays"))
    serve(pool, shared + prefix("moves"))
    # The next turn does not repeat the last block.
    pool.evictable.rank_lent(shared + prefix("moves", 3))
    assert list(pool.evictable) == [*shared, *prefix("stays"), *prefix("moves")][::-1]


def test_a_long_continuation_of_a_lent_prefix_keeps_its_place():
    pool = BlockPool(100)
    serve(pool, prefix("older"))
    serve(pool, prefix("long", 8))
    pool.evictable.rank_lent(prefix("long", 2))
    assert list(pool.evictable) == [*prefix("long", 8), *prefix("older")][::-1]


def test_a_retained_prefix_outlasts_any_traffic_until_its_time_is_up():
    pool, terms = BlockPool(16), Retention(duration_s=300, share=0.5)
    serve(pool, prefix("a"), keep=terms)
    serve(pool, prefix("b"), keep=terms)
    serve(pool, prefix("b"), keep=terms, now_s=200)
    for now_s, kept in ((299, "ab"), (300, "b"), (500, "")):
        pool.expire_retentions(now_s)
        flood(pool)
        assert [len(pool.match(prefix(each))) for each in "ab"] == [4 * (e in kept) for e in "ab"]
    assert not pool.retained.keys


def test_a_tenant_over_its_quota_loses_its_own_oldest_prefix_and_no_one_elses():
    pool = BlockPool(24)
    serve(pool, prefix("other"), keep=Retention(duration_s=300, share=0.25), tenant="other")
    for now_s, (name, duration_s) in enumerate([("a", 86_400), ("b", 300), ("c", 3600)]):
        serve(pool, prefix(name), keep=Retention(duration_s=duration_s, share=0.25), now_s=now_s)
    flood(pool)
    assert [len(pool.match(prefix(each))) for each in ("other", "a", "b", "c")] == [4, 0, 2, 4]


def test_a_prefix_that_two_tenants_retain_stays_when_one_lets_go():
    pool = BlockPool(16)
    for tenant, duration_s in (("a", 3600), ("b", 300)):
        serve(pool, prefix("p"), keep=Retention(duration_s=duration_s, share=0.5), tenant=tenant)
    pool.expire_retentions(1000)
    flood(pool)
    assert len(pool.match(prefix("p"))) == 4


def test_retained_blocks_give_way_to_a_request_that_needs_them():
    pool = BlockPool(8)
    serve(pool, prefix("kept", 8), keep=Retention(duration_s=300, share=1))
    assert pool.free_blocks == 8
    serve(pool, prefix("new", 6))
    assert len(pool.match(prefix("kept", 8))) == 2


@pytest.mark.parametrize("seed", range(10))
def test_a_prefix_is_always_evicted_from_its_end(seed, monkeypatch):
    """Routers rely on it to find a prefix's length by bisection."""
    rng, pool = random.Random(seed), BlockPool(40)
    monkeypatch.setattr(
        Lifetimes, "current", lambda _: [rng.choice([0.2, 1, 5]) for _ in BlockKind]
    )
    for now_s in range(300):
        path = "".join(rng.choices("ab", k=rng.randint(1, 9)))
        terms = Retention(duration_s=rng.choice([5, 50]), share=rng.choice([0.1, 0.6]))
        keep = terms if rng.random() < 0.2 else None
        keys = [path[: at + 1] for at in range(len(path))]
        serve(pool, keys, keep, rng.choice("xy"), now_s)
        if rng.random() < 0.3:
            pool.evictable.rank_lent(keys[: rng.randint(1, len(keys))])
        pool.expire_retentions(now_s)
        order = {key: at for at, key in enumerate(pool.evictable)}
        assert len(order) == pool.cached_blocks
        assert all(order[key[:-1]] > at for key, at in order.items() if len(key) > 1)
