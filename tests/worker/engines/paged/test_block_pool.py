from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.eviction.lifetimes import BlockKind


def fill(pool, keys):
    blocks = pool.allocate(len(keys))
    pool.commit(blocks, keys)
    return blocks


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool = BlockPool(4)
    pool.release(fill(pool, [10, 11]))
    pool.release(fill(pool, [20, 21]))
    again = pool.match([10, 11])
    pool.retain(again)
    pool.rank([10, 11], [BlockKind.REUSED] * 2)
    pool.release(again)
    assert pool.take_changes() == dict.fromkeys([10, 11, 20, 21], True)
    pool.allocate(1)
    assert pool.take_changes() == {21: False}
    assert (len(pool.match([10, 11])), len(pool.match([20, 21]))) == (2, 1)


def test_empty_blocks_go_first_and_used_ones_never():
    pool = BlockPool(3)
    used = fill(pool, [1])
    pool.release(fill(pool, [2]))
    pool.allocate(1)
    assert pool.cached_blocks == 2
    pool.allocate(1)
    assert (pool.match([1]), pool.match([2]), pool.free_blocks) == (used, [], 0)


def test_a_shared_block_is_used_until_its_last_reference_goes():
    pool = BlockPool(2)
    blocks = fill(pool, [1])
    pool.retain(blocks)
    pool.release(blocks)
    assert pool.used_blocks == 1
    pool.release(blocks)
    assert (pool.used_blocks, pool.cached_blocks) == (0, 1)


def test_a_key_computed_again_moves_to_the_block_in_use():
    pool = BlockPool(2)
    pool.release(fill(pool, [1]))
    twin = fill(pool, [1])
    pool.allocate(1)
    assert pool.match([1]) == twin
    assert pool.take_changes() == {1: True}
