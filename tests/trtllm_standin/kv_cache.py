"""The library's block reuse, and its events: they name no salt or adapter, and can be dropped."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

from tests.trtllm_standin.configs import KvCache

_WINDOW_TOKENS = 4096


class BlockCache:
    def __init__(self, config: KvCache, rank: int | None = None) -> None:
        """`rank` is None without attention data parallelism."""
        self._tag = {} if rank is None else {"attention_dp_rank": rank}
        self.block_tokens = config.tokens_per_block
        self.gpu_blocks = self.blocks_for(config.max_tokens or 1 << 16)
        self.host_blocks = (config.host_cache_size or 0) >> 20
        self.events: deque[dict] = deque(maxlen=config.event_buffer_max_size)
        self._reuse = config.enable_block_reuse
        self._next_event = 0
        # Least recently used first, and so each block before its parent.
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._emit(type="created", num_blocks_per_cache_level=[self.gpu_blocks, self.host_blocks])

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def match(self, tokens: Sequence[int], scope: str) -> int:
        matched = 0
        for block_hash, block in self._split(tokens[:-1], scope):
            if len(block) < self.block_tokens or block_hash not in self._blocks:
                break
            matched += len(block)
        return matched

    def store(self, tokens: Sequence[int], scope: str) -> None:
        """The last block is stored even if it is partial."""
        if not self._reuse:
            return
        chain = list(self._split(tokens, scope))
        known = sum(block_hash in self._blocks for block_hash, _ in chain)
        for block_hash, _ in reversed(chain):
            self._blocks[block_hash] = None
            self._blocks.move_to_end(block_hash)
        if chain[known:]:
            self._emit(
                type="stored",
                parent_hash=chain[known - 1][0] if known else None,
                blocks=[_stored_block(*each) for each in chain[known:]],
            )

    def evict(self, used_blocks: int) -> None:
        room = max(self.gpu_blocks + self.host_blocks - used_blocks, 0)
        evicted = [self._blocks.popitem(last=False)[0] for _ in range(len(self._blocks) - room)]
        if evicted:
            self._emit(type="removed", block_hashes=evicted)

    def _split(self, tokens: Sequence[int], scope: str) -> Iterator[tuple[int, Sequence[int]]]:
        block_hash = xxh3_64_intdigest(scope.encode())
        for start in range(0, len(tokens), self.block_tokens):
            block = tokens[start : start + self.block_tokens]
            block_hash = xxh3_64_intdigest(f"{block_hash}{block}".encode())
            yield block_hash, block

    def _emit(self, **data: object) -> None:
        event = {"event_id": self._next_event, "window_size": _WINDOW_TOKENS, "data": data}
        self.events.append(event | self._tag)
        self._next_event += 1


def _stored_block(block_hash: int, tokens: Sequence[int]) -> dict:
    return {
        "type": "stored_block",
        "block_hash": block_hash,
        "tokens": [{"type": "unique_token", "token_id": t, "token_extra_id": 0} for t in tokens],
        "cache_level": 0,
        "priority": 35,
    }
