import msgspec

from protocol.block_keys import block_keys, root_key
from tests.support.workers import make_order
from worker.engines.vllm.block_index import VllmBlockIndex, library_salt

TOKENS = list(range(8))
KEYS = block_keys(TOKENS, 4, root_key("tenant"))
SALT = library_salt(make_order(TOKENS, cache_salt="tenant"))


def stored(hashes=(1, 2), **fields):
    event = {"type": "BlockStored", "block_hashes": hashes, "token_ids": TOKENS, "block_size": 4}
    return event | {"extra_keys": [[SALT], None]} | fields


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes} | fields


def apply(index, number, *events):
    return index.apply(number, msgspec.msgpack.encode([0.0, events]))


def test_a_gap_forgets_every_block_and_guesses_no_parent():
    index = VllmBlockIndex(4)
    assert apply(index, 0, stored()) == dict.fromkeys(KEYS, True)
    child = stored((3, 4), parent_block_hash=2, extra_keys=None)
    assert apply(index, 2, child) == dict.fromkeys(KEYS, False)


def test_a_block_stays_until_its_last_copy_is_removed():
    index = VllmBlockIndex(4)
    apply(index, 0, stored(), stored())
    assert apply(index, 1, removed(2)) == {}
    assert apply(index, 2, removed(2)) == {KEYS[1]: False}


def test_only_the_group_with_full_attention_is_followed():
    index = VllmBlockIndex(4)
    apply(index, 0, stored(group_idx=0, kv_cache_spec_sliding_window=4), stored(group_idx=1))
    assert apply(index, 1, removed(1, group_idx=0), removed(1, group_idx=1, medium="CPU")) == {}
    assert apply(index, 2, removed(1, group_idx=1)) == {KEYS[0]: False}


def test_a_larger_block_has_several_keys_and_a_skipped_one_gives_none():
    assert apply(VllmBlockIndex(4), 0, stored((1,), block_size=8)) == dict.fromkeys(KEYS, True)
    assert apply(VllmBlockIndex(4), 0, stored((2,))) == {}
