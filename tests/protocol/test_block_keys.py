import subprocess
import sys

from protocol.block_keys import block_keys, root_key


def test_a_key_stands_for_its_whole_prefix():
    keys = block_keys([1, 2, 3, 4, 5, 6, 7], 2, root_key())
    other_start = block_keys([9, 2, 3, 4, 5, 6], 2, root_key())
    assert len(keys) == 3
    assert block_keys([1, 2, 3, 4, 9, 9], 2, root_key())[:2] == keys[:2]
    assert not set(keys) & set(other_start)


def test_a_chain_can_be_continued():
    keys = block_keys(range(8), 2, root_key())
    assert block_keys(range(4, 8), 2, keys[1]) == keys[2:]


def test_salts_and_adapters_have_roots_of_their_own():
    pairs = [("", ""), ("a", ""), ("", "a"), ("ab", ""), ("a", "b")]
    assert len({root_key(*pair) for pair in pairs}) == len(pairs)


def test_keys_are_the_same_in_another_process():
    code = "from protocol.block_keys import *; print(block_keys(range(8), 4, root_key('s')))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == str(block_keys(range(8), 4, root_key("s")))
