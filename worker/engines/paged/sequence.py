"""One order's progress through a paged engine."""

from collections.abc import Sequence
from typing import NamedTuple

from protocol.block_keys import block_keys, root_key
from protocol.features import required_features
from protocol.tokens import order_tokens
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import FEATURE_SEED, Ending, KvSource, OrderStart, WorkOrder
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.eviction.lifetimes import kinds_of
from worker.engines.paged.runner import NO_ADAPTER, Chunk, TokenHistory, pending_token


class SchedulerLoad(NamedTuple):
    """What a sequence will cost, going by the cache as it was when it began to wait."""

    tokens: int = 0
    attention: int = 0
    blocks: int = 0


class TokenSequence:
    """Progress is one counter: the first `computed` tokens have their KV in `blocks`.

    It makes no difference whether that KV was computed here, found in the cache or received.
    """

    def __init__(
        self, order: WorkOrder, ticket: Ticket | None, block_tokens: int, now_s: float
    ) -> None:
        self.order_id = order.order_id
        self.tokens = order_tokens(order)
        self.prompt_tokens = order.prompt_tokens
        self.max_length = order.prompt_tokens + order.sampling.max_tokens
        self.prefill_only = order.prefill_only
        self.priority = order.priority
        self.tenant = order.tenant
        self.due_s = now_s + order.due_in_ms / 1e3
        self.expected_blocks = order.expected_blocks
        self.reused_blocks = order.reused_blocks
        self._retentions = order.retentions
        # Where KV can be had. Each is cleared once it has been tried.
        self.ticket = ticket
        self.kv_source: KvSource | None = order.kv_source if order.kv_source.blocks else None
        self.awaits_kv = order.awaits_kv
        self.adapter_slot = NO_ADAPTER
        self.is_prepared = not (order.adapter or order.HasField("grammar"))
        self.computed = 0
        # What steps under way will add to `computed`, and which draw of the last is this one's.
        self.planned = 0
        self.draw = 0
        self.blocks: list[int] = []
        # How many of `blocks` the pool knows by their keys.
        self.committed_blocks = 0
        self.was_admitted = False
        self.ended = False
        # None once it has been reported, with the first token.
        self.start: OrderStart | None = OrderStart(order_id=order.order_id)
        self.stage_began_s = now_s
        is_plain = required_features(order).keys() <= {FEATURE_SEED}
        self.history = None if is_plain else TokenHistory(order, self.tokens)
        self._sampling = order.sampling
        self._stop_tokens = tuple(order.sampling.stop_token_ids)
        self._min_length = order.prompt_tokens + order.sampling.min_tokens
        self._block_tokens = block_tokens
        self._root_key = root_key(order.cache_salt, order.adapter)
        self._keys: list[int] = []

    @property
    def length(self) -> int:
        """The number of tokens, including the one that a `KvReady` will bring."""
        return len(self.tokens) + self.awaits_kv

    @property
    def owed_tokens(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unplanned_tokens(self) -> int:
        """0 while its next token is being drawn."""
        return len(self.tokens) - self.computed - self.planned

    @property
    def later_tokens(self) -> int:
        """The most that it may be given after its next token."""
        return 0 if self.prefill_only else self.max_length - len(self.tokens) - 1

    @property
    def is_streaming(self) -> bool:
        """Whether its client has had a token, and now waits for the next."""
        return len(self.tokens) > self.prompt_tokens

    @property
    def has_source(self) -> bool:
        """Whether its KV is to come from another worker, for which it needs no part of a step."""
        return self.ticket is not None or self.kv_source is not None or self.awaits_kv

    def give_up_on_sources(self) -> None:
        """After a failed transfer. A ticket from the same worker would only cost another wait."""
        assert self.start is not None
        self.start.transfer_failed = True
        self.ticket = self.kv_source = None

    def keys(self) -> list[int]:
        """A key for each full block of the tokens so far."""
        keys = self._keys
        if len(self.tokens) // self._block_tokens > len(keys):
            unhashed = self.tokens[len(keys) * self._block_tokens :]
            keys += block_keys(unhashed, self._block_tokens, keys[-1] if keys else self._root_key)
        return keys

    def reusable_keys(self) -> list[int]:
        if self._sampling.prompt_logprobs and self.length == self.prompt_tokens:
            return []
        # The last token is always computed: the next one is drawn from its logits.
        return self.keys()[: (self.length - 1) // self._block_tokens]

    def commit(self, pool: BlockPool) -> None:
        """Tell the pool what its newly full blocks hold."""
        # A step that was planned ahead may have computed a token that a cancelled order never took.
        full_blocks = min(self.computed, len(self.tokens)) // self._block_tokens
        new = slice(self.committed_blocks, full_blocks)
        pool.commit(self.blocks[new], self.keys()[new])
        self.committed_blocks = full_blocks

    def rank(self, pool: BlockPool, now_s: float) -> None:
        """Tell the pool how long to keep its blocks, as it is about to let go of them."""
        if not (self.blocks and self.committed_blocks):
            return
        keys = self.keys()[: self.committed_blocks]
        prompt_blocks = self.prompt_tokens // self._block_tokens
        pool.rank(keys, kinds_of(len(keys), prompt_blocks, self.reused_blocks))
        for terms in self._retentions:
            blocks = terms.tokens // self._block_tokens if terms.tokens else len(keys)
            pool.keep(self.tenant, keys[:blocks], terms, now_s)

    def next_chunk(self, most_tokens: int) -> Chunk:
        start, length = self.computed + self.planned, len(self.tokens)
        if start == length:
            return self.last_chunk([pending_token(self.draw)], start)
        tokens = self.tokens[start : start + most_tokens]
        if start + most_tokens < length:
            return Chunk(tokens, start, self.blocks, None, (), self.history, self.adapter_slot)
        return self.last_chunk(tokens, start)

    def last_chunk(self, tokens: Sequence[int], start: int) -> Chunk:
        """The chunk that samples the sequence's next token."""
        banned = self._stop_tokens if start + len(tokens) < self._min_length else ()
        return Chunk(
            tokens, start, self.blocks, self._sampling, banned, self.history, self.adapter_slot
        )

    def append(self, token: int) -> Ending.Reason | None:
        """Add a drawn token. Returns why the order ends with it, if it does."""
        self.tokens.append(token)
        if token in self._stop_tokens:
            return Ending.STOP
        if len(self.tokens) >= self.max_length:
            return Ending.LENGTH
        return Ending.HANDED_OFF if self.prefill_only else None

    def end_stage_ms(self, now_s: float) -> float:
        """The time since the order arrived or this was last called."""
        elapsed_s, self.stage_began_s = now_s - self.stage_began_s, now_s
        return elapsed_s * 1e3
