"""Turns the library's KV events into changes of our block keys. It does no I/O.

The library's hashes are its own, and its events name neither salt nor adapter. A block whose parent
is known takes its key from the parent's. Any other is looked for in recent orders, and is left out
unless exactly one key fits: a missing key costs a cache hit, a wrong one would mix up tenants.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from protocol.block_keys import block_keys
from protocol.tokens import TOKEN_BYTES
from protocol.worker_pb2 import WorkOrder
from worker.engines.external.cached_keys import CachedKeys

# An order's events trail its end by a poll or two.
_REMEMBER_S = 5.0


@dataclass(frozen=True, eq=False)
class IndexedPrompt:
    data: bytes
    # The root key, then a key for each full block.
    chain: list[int]


class BlockIndex(CachedKeys):
    def __init__(self, block_tokens: int, clock: Callable[[], float]) -> None:
        super().__init__(block_tokens, "TensorRT-LLM")
        self._clock = clock
        self._prompts: set[IndexedPrompt] = set()
        self._ended: deque[tuple[float, IndexedPrompt]] = deque()
        self._window_tokens = 0

    def expect(self, order: WorkOrder) -> IndexedPrompt:
        """Note an order whose blocks may be stored. Pass the result to `retire` when it ends."""
        prompt = IndexedPrompt(order.packed_tokens, self.chain_of(order))
        self._prompts.add(prompt)
        return prompt

    def retire(self, prompt: IndexedPrompt) -> None:
        self._ended.append((self._clock() + _REMEMBER_S, prompt))

    def apply(self, events: Sequence[Mapping[str, Any]]) -> dict[int, bool]:
        """Returns the keys that are now cached (True), and those that no longer are."""
        for event in events:
            self._apply(event)
        while self._ended and self._ended[0][0] < self._clock():
            self._prompts.discard(self._ended.popleft()[1])
        return self._take_changes()

    def _apply(self, event: Mapping[str, Any]) -> None:
        self._note_number(event["event_id"])
        # Layers with a shorter attention window have a pool of their own, which forgets sooner.
        window_tokens = event.get("window_size") or 0
        if window_tokens < self._window_tokens:
            return
        self._window_tokens = window_tokens
        data = event["data"]
        match data["type"]:
            case "stored":
                self._store(data["parent_hash"], data["blocks"])
            case "removed":
                for block_hash in data["block_hashes"]:
                    self._remove(block_hash)

    def _store(self, parent_hash: int | str | None, blocks: Sequence[Mapping[str, Any]]) -> None:
        tokens = array("I", [token["token_id"] for block in blocks for token in block["tokens"]])
        if len(tokens) < self._block_tokens:
            return
        if (parent := self._key_of(parent_hash)) is None:
            if not (chain := self._find_chain(tokens, at_root=parent_hash is None)):
                return
            parent = chain[-1]
            if parent_hash is not None:
                # Blocks are evicted leaf first, so the ancestors last as long as the parent.
                self._add(parent_hash, chain[1:])
        self._add_run(parent, [block["block_hash"] for block in blocks], tokens)

    def _find_chain(self, tokens: "array[int]", *, at_root: bool) -> list[int] | None:
        """The keys that lead up to these tokens, if recent orders leave only one choice."""
        data = tokens.tobytes()
        chains = {}
        for prompt in self._prompts:
            for position in (0,) if at_root else self._later_positions(prompt, data):
                rest = prompt.data[position * self._block_tokens * TOKEN_BYTES :]
                # Either may go on: the prompt into another event, the event into the reply.
                if rest.startswith(data) or data.startswith(rest):
                    chains[prompt.chain[position]] = prompt.chain[: position + 1]
        first_block = tokens[: self._block_tokens]
        # A block that is cached already is not stored again.
        fitting = [
            chain
            for parent, chain in chains.items()
            if block_keys(first_block, self._block_tokens, parent)[0] not in self._holders
        ]
        return fitting[0] if len(fitting) == 1 else None

    def _later_positions(self, prompt: IndexedPrompt, data: bytes) -> Iterator[int]:
        block_bytes = self._block_tokens * TOKEN_BYTES
        offset = prompt.data.find(data[:block_bytes], block_bytes)
        while offset > 0:
            position, misaligned = divmod(offset, block_bytes)
            if not misaligned:
                yield position
            offset = prompt.data.find(data[:block_bytes], (position + 1) * block_bytes)
