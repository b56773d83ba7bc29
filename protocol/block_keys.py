"""Keys of KV blocks: equal in every process for equal prefixes, salt and adapter."""

from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest


def root_key(cache_salt: str = "", adapter: str = "") -> int:
    """The parent of a prompt's first block."""
    # The length keeps ("ab", "") apart from ("a", "b").
    return xxh3_64_intdigest(f"{len(cache_salt)}:{cache_salt}{adapter}".encode())


def block_keys(tokens: Sequence[int], block_tokens: int, parent: int) -> list[int]:
    """A key for each full block of `tokens`, chained so that it stands for the whole prefix."""
    packed = array("I", tokens)
    data = memoryview(packed).cast("B")
    block_bytes = block_tokens * packed.itemsize
    keys = []
    for start in range(0, len(data) - block_bytes + 1, block_bytes):
        parent = xxh3_64_intdigest(data[start : start + block_bytes], seed=parent)
        keys.append(parent)
    return keys


def blocks_for(tokens: int, block_tokens: int) -> int:
    """How many blocks hold that many tokens, a last partial one included."""
    return -(-tokens // block_tokens)
