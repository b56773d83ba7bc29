"""One order's progress through a paged engine."""

from protocol.block_keys import block_keys, root_key
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import Ending, OrderStart, WorkOrder
from worker.engines.paged.runner import Chunk


class TokenSequence:
    """Progress is one counter: the first `computed` tokens have their KV in `blocks`.

    It makes no difference whether that KV was computed here, found in the cache or received.
    """

    def __init__(
        self, order: WorkOrder, ticket: Ticket | None, block_tokens: int, now_s: float
    ) -> None:
        self.order_id = order.order_id
        self.tokens = list(order.tokens)
        self.prompt_tokens = order.prompt_tokens
        self.hand_off = order.hand_off
        self.ticket = ticket
        self.computed = 0
        self.blocks: list[int] = []
        # How many of `blocks` the pool knows by their keys.
        self.committed_blocks = 0
        self.was_admitted = False
        self.ended = False
        # None once it has been reported, with the first token.
        self.start: OrderStart | None = OrderStart(order_id=order.order_id)
        self.stage_began_s = now_s
        self._sampling = order.sampling
        self._stop_tokens = tuple(order.sampling.stop_token_ids)
        self._min_length = order.prompt_tokens + order.sampling.min_tokens
        self._max_length = order.prompt_tokens + order.sampling.max_tokens
        self._block_tokens = block_tokens
        self._root_key = root_key(order.cache_salt, order.adapter)
        self._keys: list[int] = []

    @property
    def owed_tokens(self) -> int:
        return len(self.tokens) - self.computed

    def keys(self) -> list[int]:
        """A key for each full block of the tokens so far."""
        keys = self._keys
        unhashed = self.tokens[len(keys) * self._block_tokens :]
        if len(unhashed) >= self._block_tokens:
            keys += block_keys(unhashed, self._block_tokens, keys[-1] if keys else self._root_key)
        return keys

    def reusable_keys(self) -> list[int]:
        # The last token is always computed: the next one is drawn from its logits.
        return self.keys()[: (len(self.tokens) - 1) // self._block_tokens]

    def next_chunk(self, most_tokens: int) -> Chunk:
        start, length = self.computed, len(self.tokens)
        if start + most_tokens < length:
            return Chunk(self.tokens[start : start + most_tokens], start, self.blocks, None)
        banned = self._stop_tokens if length < self._min_length else ()
        return Chunk(self.tokens[start:], start, self.blocks, self._sampling, banned)

    def append(self, token: int) -> Ending.Reason | None:
        """Add a drawn token. Returns why the order ends with it, if it does."""
        self.tokens.append(token)
        if token in self._stop_tokens:
            return Ending.STOP
        if len(self.tokens) >= self._max_length:
            return Ending.LENGTH
        return Ending.HANDED_OFF if self.hand_off else None

    def end_stage_ms(self, now_s: float) -> float:
        """The time since the order arrived or this was last called."""
        elapsed_s, self.stage_began_s = now_s - self.stage_began_s, now_s
        return elapsed_s * 1e3
