"""Which of our block keys a library has cached, kept under the library's own block hashes."""

from collections import Counter
from collections.abc import Hashable, Sequence


class CachedKeys:
    """A subclass reads the library's events, and calls `_add` and `_remove`. It does no I/O."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        # The keys that stand or fall with a hash. The last one is the parent of its children.
        self._keys_of: dict[Hashable, Sequence[int]] = {}
        self._holders: Counter[int] = Counter()
        self._changes: dict[int, bool] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def leading_tokens(self, keys: Sequence[int], input_tokens: int) -> int:
        """How many of a prompt's first `input_tokens` are cached. The last token never is."""
        blocks = 0
        reusable = (input_tokens - 1) // self._block_tokens
        while blocks < reusable and keys[blocks] in self._holders:
            blocks += 1
        return blocks * self._block_tokens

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
        """The safe answer to lost events: any block may have been evicted meanwhile, and neither
        library can be asked for a snapshot."""
        for block_hash in list(self._keys_of):
            self._remove(block_hash)
