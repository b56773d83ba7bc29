"""Which of our block keys a library has cached, kept under the library's own block hashes."""

from collections import Counter
from collections.abc import Hashable, Sequence

from protocol.block_keys import block_keys, root_key
from protocol.logs import log
from protocol.tokens import order_tokens
from protocol.worker_pb2 import WorkOrder


class CachedKeys:
    """A subclass reads the library's events, and calls `_add` and `_remove`. It does no I/O."""

    def __init__(self, block_tokens: int, title: str) -> None:
        """`title` is how messages name the library."""
        self._title = title
        self._next_number = 0
        self._block_tokens = block_tokens
        # The keys that stand or fall with a hash. The last one is the parent of its children.
        self._keys_of: dict[Hashable, Sequence[int]] = {}
        self._holders: Counter[int] = Counter()
        self._changes: dict[int, bool] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def chain_of(self, order: WorkOrder) -> list[int]:
        """The root key of the order's tenant and adapter, then a key for each full block."""
        root = root_key(order.cache_salt, order.adapter)
        return [root, *block_keys(order_tokens(order), self._block_tokens, root)]

    def leading_tokens(self, chain: Sequence[int], input_tokens: int) -> int:
        """How many of a prompt's first `input_tokens` are cached. The last token never is."""
        blocks = 0
        reusable = (input_tokens - 1) // self._block_tokens
        while blocks < reusable and chain[blocks + 1] in self._holders:
            blocks += 1
        return blocks * self._block_tokens

    def _note_number(self, number: int) -> None:
        """The libraries number what they publish. After a gap any block may have been evicted,
        and neither can be asked for a snapshot, so all are forgotten."""
        if number != self._next_number and self._keys_of:
            log.warning(
                "%s dropped KV events; this worker's prefix index has been reset", self._title
            )
            self._clear()
        self._next_number = number + 1

    def _key_of(self, block_hash: Hashable) -> int | None:
        """The key from which the keys of this block's children follow, if the block is known."""
        return keys[-1] if (keys := self._keys_of.get(block_hash)) else None

    def _add_run(
        self, parent: int, hashes: Sequence[Hashable], tokens: Sequence[int], per_hash: int = 1
    ) -> None:
        """Consecutive blocks, each as large as `per_hash` of ours. A partial one gets no key."""
        keys = block_keys(tokens, self._block_tokens, parent)
        for position, block_hash in enumerate(hashes[: len(keys) // per_hash]):
            self._add(block_hash, keys[position * per_hash : (position + 1) * per_hash])

    def _take_changes(self) -> dict[int, bool]:
        changes, self._changes = self._changes, {}
        return changes

    def _add(self, block_hash: Hashable, keys: Sequence[int]) -> None:
        if block_hash in self._keys_of:
            return
        self._keys_of[block_hash] = keys
        for key in keys:
            self._holders[key] += 1
            if self._holders[key] == 1:
                self._changes[key] = True

    def _remove(self, block_hash: Hashable) -> None:
        for key in self._keys_of.pop(block_hash, ()):
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._changes[key] = False

    def _clear(self) -> None:
        for block_hash in list(self._keys_of):
            self._remove(block_hash)
