import random

import pytest

from protocol.block_keys import block_keys, root_key
from tests.support.workers import make_order
from tests.trtllm_standin.configs import KvCache
from tests.trtllm_standin.kv_cache import BlockCache
from worker.engines.trtllm.block_index import BlockIndex

SYSTEM = list(range(100, 108))


class Rig:
    """The stand-in's cache, an index that follows it, and the keys that a router would hold."""

    def __init__(self):
        self.now_s = 0
        self.cache = BlockCache(KvCache(tokens_per_block=4, event_buffer_max_size=100))
        self.index = BlockIndex(4, lambda: self.now_s)
        self.keys = set()

    def serve(self, tokens, salt="", reply=()):
        self.index.retire(self.index.expect(make_order(tokens, cache_salt=salt)))
        self.cache.store([*tokens, *reply], salt)

    def poll(self, events=None):
        changes = self.index.apply(list(self.cache.events) if events is None else events)
        self.cache.events.clear()
        self.keys = {key for key in self.keys | changes.keys() if changes.get(key, True)}
        assert len(self.index) == len(self.keys)
        return self.keys


def keys_of(tokens, salt=""):
    return set(block_keys(tokens, 4, root_key(salt)))


@pytest.fixture
def rig():
    return Rig()


def test_a_reply_extends_its_prompt_and_a_partial_block_gets_no_key(rig):
    rig.serve([1, 2], "a", reply=range(3, 11))
    assert rig.poll() == keys_of(range(1, 9), "a")


def test_tenants_that_share_a_system_prompt_get_keys_of_their_own(rig):
    rig.serve([*SYSTEM, 1, 1, 1, 1], "a")
    rig.serve([*SYSTEM, 2, 2, 2, 2], "b")
    assert rig.poll() == keys_of([*SYSTEM, 1, 1, 1, 1], "a") | keys_of([*SYSTEM, 2, 2, 2, 2], "b")


def test_blocks_that_could_be_either_tenants_wait_for_a_prompt_that_tells(rig):
    rig.serve(SYSTEM, "a")
    rig.serve(SYSTEM, "b")
    assert rig.poll() == set()
    rig.serve([*SYSTEM, 1, 1, 1, 1], "b")
    assert rig.poll() == keys_of([*SYSTEM, 1, 1, 1, 1], "b")


def test_an_order_that_ended_long_ago_is_no_candidate(rig):
    rig.index.retire(rig.index.expect(make_order(SYSTEM, cache_salt="a")))
    rig.now_s = 60
    rig.poll()
    rig.serve(SYSTEM, "b")
    assert rig.poll() == keys_of(SYSTEM, "b")


def test_after_a_gap_a_prefix_that_is_still_in_use_comes_back(rig):
    rig.serve(SYSTEM)
    rig.poll()
    rig.serve([7, 7, 7, 7])
    rig.cache.events.clear()
    rig.serve([*SYSTEM, 1, 1, 1, 1])
    assert rig.poll() == keys_of([*SYSTEM, 1, 1, 1, 1])
    rig.cache.evict(used_blocks=1 << 20)
    assert rig.poll() == set()


def test_the_events_of_a_shorter_windows_pool_are_ignored(rig):
    rig.serve(SYSTEM)
    rig.poll()
    rig.cache.evict(used_blocks=1 << 20)
    assert rig.poll([event | {"window_size": 16} for event in rig.cache.events]) == keys_of(SYSTEM)


@pytest.mark.parametrize("seed", range(20))
def test_no_key_stands_for_a_block_that_its_tenant_lacks(rig, seed):
    rng = random.Random(seed)
    served, most_keys = [], 0
    for _ in range(60):
        for _ in range(rng.randint(1, 3)):
            blocks = [[rng.randrange(2)] * 4 for _ in range(rng.randint(1, 4))]
            served.append(([token for block in blocks for token in block], rng.choice("abc")))
            rig.cache.evict(rig.cache.gpu_blocks - 12)
            if rng.random() < 0.1:
                rig.cache.events.clear()
            rig.serve(*served[-1])
        if not rig.cache.events:
            continue  # a gap shows only with the next event
        rig.now_s += rng.choice([0, 10])
        cached = set()
        for tokens, salt in served:
            cached |= keys_of(tokens[: rig.cache.match([*tokens, 0], salt)], salt)
        assert rig.poll() <= cached
        most_keys = max(most_keys, len(rig.keys))
    assert most_keys > 4
