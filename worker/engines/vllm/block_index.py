"""Turns vLLM's KV events into changes of our block keys. It does no I/O.

vLLM's hashes are its own, so each block's key is made from its parent's key and its tokens. A
prompt's first block has no parent, but its event repeats the request's cache salt, into which we
write the root key of the tenant and the adapter.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import msgspec

from protocol.block_keys import root_key
from protocol.worker_pb2 import WorkOrder
from worker.engines.external.cached_keys import CachedKeys

_SALT = re.compile(r"([0-9a-f]{16})[0-9a-f]{64}")


def library_salt(order: WorkOrder) -> str:
    """Never empty, because vLLM hashes an adapter's name and a salt in the same way."""
    digest = hashlib.sha256(order.cache_salt.encode()).hexdigest()
    return f"{root_key(order.cache_salt, order.adapter):016x}{digest}"


class VllmBlockIndex(CachedKeys):
    def __init__(self, block_tokens: int) -> None:
        super().__init__(block_tokens, "vLLM")
        # Requests that compute the same block at once each store, and later remove, a copy.
        self._copies: Counter[Hashable] = Counter()
        # A model with several kinds of layer has a cache group for each. One of them is followed.
        self._group: int | None = None

    def apply(self, number: int, batch: bytes) -> dict[int, bool]:
        """Returns the keys that are now cached (True), and those that no longer are."""
        self._note_number(number)
        events = [each for each in msgspec.msgpack.decode(batch)[1] if _is_on_gpu(each)]
        stored = [each for each in events if each["type"] == "BlockStored"]
        if self._group is None and stored:
            self._group = min(stored, key=_forgets_sooner).get("group_idx") or 0
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self._clear()
            elif (event.get("group_idx") or 0) != self._group:
                continue
            elif event["type"] == "BlockStored":
                self._store(event)
            elif event["type"] == "BlockRemoved":
                for block_hash in event["block_hashes"]:
                    self._remove_copy(block_hash)
        return self._take_changes()

    def _store(self, event: Mapping[str, Any]) -> None:
        hashes, tokens = event["block_hashes"], event["token_ids"]
        # vLLM enlarges the blocks of some models, and leaves out blocks behind a sliding window.
        per_block, misfit = divmod(event["block_size"], self._block_tokens)
        if misfit or len(hashes) * event["block_size"] != len(tokens):
            return
        # A missing key costs a cache hit, but a guessed one could mix up tenants.
        if (parent := self._parent_key(event)) is None:
            return
        self._copies.update(hashes)
        self._add_run(parent, hashes, tokens, per_block)

    def _parent_key(self, event: Mapping[str, Any]) -> int | None:
        if (parent_hash := event.get("parent_block_hash")) is not None:
            return self._key_of(parent_hash)
        first_block = (event.get("extra_keys") or [None])[0] or ()
        # The salt comes after the adapter's name.
        salts = [_SALT.fullmatch(each) for each in first_block if isinstance(each, str)]
        return int(salts[-1][1], 16) if salts and salts[-1] else None

    def _remove_copy(self, block_hash: Hashable) -> None:
        self._copies[block_hash] -= 1
        if self._copies[block_hash] <= 0:
            del self._copies[block_hash]
            self._remove(block_hash)

    def _clear(self) -> None:
        super()._clear()
        self._copies.clear()


def _is_on_gpu(event: Mapping[str, Any]) -> bool:
    return event.get("medium") in (None, "GPU")


def _forgets_sooner(event: Mapping[str, Any]) -> bool:
    is_state = event.get("kv_cache_spec_kind") == "mamba"
    return is_state or bool(event.get("kv_cache_spec_sliding_window"))
