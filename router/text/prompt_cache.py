"""Remembers the tokens and block keys of how prompts begin, so that only the rest is worked out."""

import itertools
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from msgspec import Struct

from protocol.block_keys import block_keys, root_key

# Its objects' headers and its place in the table.
_ENTRY_BYTES = 400


class Prompt(NamedTuple):
    tokens: "array[int]"
    # Of its leading blocks, as far as they are known.
    block_keys: list[int]


class _Entry(NamedTuple):
    """One part of a text, after all that came before it."""

    # Stands for the text up to its end.
    number: int
    packed_tokens: bytes
    # Of the blocks that end within it.
    packed_keys: bytes
    size_bytes: int


# The number of the entry before, or else the scope; and the part itself, so nothing can collide.
_Place = tuple[Hashable, str]


class PromptCache:
    """A tree of parts, which drops the least recently used. Any thread may call it."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._entries: OrderedDict[_Place, _Entry] = OrderedDict()
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def find(self, scope: Hashable, parts: Sequence[str]) -> list[_Entry]:
        """For as many leading parts as are known."""
        found, before, get = [], scope, self._entries.get
        with self._lock:
            for part in parts:
                if (entry := get((before, part))) is None:
                    break
                found.append(entry)
                before = entry.number
        return found

    def new_entry(self, part: str, packed_tokens: bytes, packed_keys: bytes) -> _Entry:
        size_bytes = _ENTRY_BYTES + sys.getsizeof(part) + len(packed_tokens) + len(packed_keys)
        return _Entry(next(self._numbers), packed_tokens, packed_keys, size_bytes)

    def keep(self, scope: Hashable, parts: Sequence[str], path: list[_Entry]) -> None:
        befores = [scope, *(entry.number for entry in path)]
        entries = self._entries
        with self._lock:
            # Last part first, so that a prompt is forgotten from its end.
            for at in reversed(range(len(path))):
                place = befores[at], parts[at]
                try:
                    entries.move_to_end(place)
                except KeyError:
                    entries[place] = path[at]
                    self.used_bytes += path[at].size_bytes
            self._evict()

    def resize(self, capacity_bytes: int) -> None:
        with self._lock:
            self.capacity_bytes = capacity_bytes
            self._evict()

    def _evict(self) -> None:
        while self.used_bytes > self.capacity_bytes:
            self.used_bytes -= self._entries.popitem(last=False)[1].size_bytes


class CacheScope(Struct, frozen=True):
    """What one request may share with others, and what its block keys depend on."""

    cache: PromptCache
    cache_salt: str
    adapter: str
    block_tokens: int

    def assemble(
        self, parts: list[str], way: Hashable, encode_from: Callable[[int], list["array[int]"]]
    ) -> Prompt:
        """`encode_from` gives the tokens of each part from that one on; `way` says how it does."""
        cache, scope = self.cache, (self.cache_salt, self.adapter, self.block_tokens, way)
        # The last part ends where its text does, and not at a split point.
        path = cache.find(scope, parts[:-1])
        tokens = array("I", b"".join([entry.packed_tokens for entry in path]))
        keys = array("Q", b"".join([entry.packed_keys for entry in path])).tolist()
        for new_tokens in encode_from(len(path)):
            tokens += new_tokens
            parent = keys[-1] if keys else root_key(self.cache_salt, self.adapter)
            unhashed = tokens[len(keys) * self.block_tokens :]
            keys += (new_keys := block_keys(unhashed, self.block_tokens, parent))
            if len(path) < len(parts) - 1:
                packed = new_tokens.tobytes(), array("Q", new_keys).tobytes()
                path.append(cache.new_entry(parts[len(path)], *packed))
        cache.keep(scope, parts, path)
        return Prompt(tokens, keys)
