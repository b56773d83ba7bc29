"""Predicts what one request would cost on given workers, from their load and measured step costs.

A cost is in seconds of latency, summed over this request and all that it would delay.
"""

import math
from dataclasses import dataclass

from protocol.adapter_ids import name_in
from protocol.block_keys import blocks_for
from protocol.step_costs import DUE_SOON_S, added_experts_s, attention_of, decode_step_s
from protocol.worker_pb2 import FEATURE_FETCH
from router.fleet.links import Links
from router.fleet.worker_view import WorkerView
from router.placement.request import PlacementRequest
from router.placement.route import Route, Target
from router.settings import SloSettings

# A prefill also delays the streams that will start on its worker before it ends.
_COMING_STREAMS = 0.5
# The weight of a second of delay spread over a reply, relative to a second of TTFT.
_STREAM_WEIGHT = 0.05
# Tails matter more than means: at this TTFT, each second counts twice.
_LONG_WAIT_S = 2
# A second copy of a prefix evicts another. The price is this share of the time to compute it.
_DUPLICATE_PRICE = 0.5
# If measured steps show no cost of context, this many tokens cost one step, so load still spreads.
_TOKENS_WORTH_A_STEP = 500_000
# The largest share of a worker's blocks that is kept free for its streams to grow into.
_MOST_HEADROOM = 0.05
# The share of blocks and slots that a heavy tenant must leave free, since streams hold them long.
_RESERVE = 1 / 16
# Predictions are rough, so they must meet an objective with this share of it to spare.
_TTFT_MARGIN = 0.2
_TPOT_MARGIN = 0.05
# The most of the TPOT objective that one local prefill may use up, so that later ones still fit.
_MOST_PAUSE_SHARE = 0.25
# Waiting for a peer to compute a prefix is never much sooner than computing it, but spares a GPU.
_FOLLOW_ALLOWANCE = 1.25
# Roughly the time to load a LoRA adapter, which may also evict one that is needed again.
_ADAPTER_LOAD_S = 0.2


@dataclass(slots=True)
class Prefix:
    """The longest prefix of a request that some worker has."""

    blocks: int = 0
    kv_source: WorkerView | None = None
    # How many blocks the KV source has, and will have once it has computed its prompts.
    stored_blocks: int = 0
    coming_blocks: int = 0


@dataclass(slots=True)
class Prefill:
    """The prompt, computed on one worker."""

    target: Target
    wait_s: float
    own_s: float
    compute_s: float
    misses_ttft: bool
    cost_s: float


class CostModel:
    def __init__(
        self,
        request: PlacementRequest,
        block_tokens: int,
        links: Links,
        slo: SloSettings,
        mean_reply_tokens: float,
    ) -> None:
        self._request = request
        self._block_tokens = block_tokens
        self._links = links
        self._slo = slo
        self._mean_reply_tokens = mean_reply_tokens
        self._blocks = blocks_for(request.tokens + 1, block_tokens)
        # The last worker's cached blocks: a good guess for the next, as most share a system prompt.
        self._cached_blocks = 0

    def prefill(self, worker: WorkerView, prefix: Prefix) -> Prefill:
        step_costs, target = worker.step_costs, self._target(worker)
        fetch_s = self._restore_s(target) + self._choose_fetch(target, prefix)
        start = max(target.held_blocks, target.source_blocks) * self._block_tokens
        target.tokens = self._request.tokens - start
        target.attention = attention_of(start, target.tokens)
        compute_s = worker.prefill_s(target.tokens, target.attention)
        step_tokens, step_s = worker.hello.step_tokens, worker.decode_step_s
        own_s = fetch_s + compute_s + math.ceil(target.tokens / step_tokens) * step_costs.step_s
        wait_s = (
            _queue_s(worker)
            + worker.queued_tokens / step_tokens * step_s
            + math.ceil(target.tokens / step_tokens) * (step_s - step_costs.step_s)
        )
        # The whole queue is a cost: the request either waits for it or delays those it overtakes.
        queue_s = wait_s
        if worker.report.deferrable_tokens and self._slo.due_in_s(own_s) <= DUE_SOON_S:
            passed_tokens = max(0, worker.report.deferrable_tokens - step_tokens)
            wait_s *= 1 - passed_tokens / max(passed_tokens + 1, worker.queued_tokens)
        objective_s = self._slo.first_token_s(step_costs.step_s + self._compute_s(worker, 0))
        used = 0.0
        if objective_s is not None:
            # A prompt that is too long to be on time is still not to be kept waiting.
            used = wait_s / (objective_s - own_s if own_s < objective_s else objective_s)
        cost_s = own_s + queue_s * _urgency(used, _TTFT_MARGIN)
        cost_s += (queue_s + own_s) ** 2 / _LONG_WAIT_S
        cost_s += self._duplicate_s(target, prefix.blocks) + self._adapter_s(worker)
        return Prefill(target, wait_s, own_s, compute_s, used > 1 - _TTFT_MARGIN, cost_s)

    def local(self, worker: WorkerView, prefix: Prefix) -> Route:
        prefill = self.prefill(worker, prefix)
        streams = max(worker.requests, worker.pause_share * self._mean_reply_tokens)
        delayed_s = prefill.compute_s * (streams + _COMING_STREAMS)
        queue_s = _queue_s(worker)
        gap_s = self._coming_gap_s(worker, queue_s)
        stream_s = delayed_s + self._streaming_s(prefill.target, queue_s)
        pause_ms = 1e3 * prefill.compute_s / self._mean_reply_tokens if worker.requests else 0
        spoils_streams = pause_ms > _MOST_PAUSE_SHARE * (self._slo.tpot_ms or math.inf)
        return Route(
            prefill=None,
            decode=prefill.target,
            wait_s=prefill.wait_s,
            own_s=prefill.own_s,
            room_wait_s=self._room_wait_s(prefill.target),
            cost_s=prefill.cost_s + self._stream_price(gap_s) * stream_s,
            misses_ttft=prefill.misses_ttft,
            misses_tpot=self._misses_tpot(prefill.target, gap_s, prefill.compute_s),
            spoils_streams=spoils_streams,
        )

    def remote(self, prefill: Prefill, worker: WorkerView, prefix: Prefix) -> Route:
        target, holder = self._target(worker), prefill.target.worker
        route = Route(
            prefill.target,
            target,
            prefill.wait_s,
            prefill.own_s,
            0,
            prefill.cost_s,
            prefill.misses_ttft,
        )
        if self._request.reply_tokens == 1:
            return route
        first_token_s = prefill.wait_s + prefill.own_s
        lacking_tokens = self._request.tokens - target.cached_blocks * self._block_tokens
        hand_off_s = self._links.transfer_s(holder, worker, lacking_tokens)
        last_chunk_tokens = min(prefill.target.tokens, holder.hello.step_tokens)
        can_follow = FEATURE_FETCH in worker.hello.features
        if can_follow and lacking_tokens - last_chunk_tokens >= self._block_tokens:
            target.kv_source, target.source_blocks = holder, len(self._request.keys)
            target.source_is_computing = True
            last_s = self._links.transfer_s(holder, worker, last_chunk_tokens)
            hand_off_s = max(last_s, hand_off_s - first_token_s)
        route.room_wait_s = self._room_wait_s(target)
        if route.room_wait_s and self._request.leaves_reserve:
            # Require room now: if the room predicted did not appear, it would use the reserve.
            route.room_wait_s += first_token_s
        queue_s = _queue_s(worker)
        gap_s = self._coming_gap_s(worker, queue_s)
        route.misses_tpot = self._misses_tpot(target, gap_s, hand_off_s)
        slowed_s = self._streaming_s(target, max(0, queue_s - first_token_s))
        route.cost_s += (
            hand_off_s
            + self._stream_price(gap_s) * slowed_s
            + self._duplicate_s(target, prefix.blocks)
            + self._adapter_s(worker)
        )
        return route

    def reader(self, worker: WorkerView) -> Route:
        """The route to a decode worker, for a request whose KV a prefill worker already holds."""
        target = self._target(worker)
        cost_s = self._streaming_s(target, _queue_s(worker)) + self._adapter_s(worker)
        return Route(None, target, 0, 0, self._room_wait_s(target), cost_s)

    def _target(self, worker: WorkerView) -> Target:
        cached_blocks = worker.index.cached_blocks(self._request.keys, self._cached_blocks)
        self._cached_blocks = cached_blocks
        held_blocks = worker.index.held_blocks(self._request.keys, cached_blocks)
        return Target(worker, cached_blocks, held_blocks, self._blocks - cached_blocks)

    def _restore_s(self, target: Target) -> float:
        tokens = (target.held_blocks - target.cached_blocks) * self._block_tokens
        return tokens * target.worker.step_costs.restore_token_s

    def _adapter_s(self, worker: WorkerView) -> float:
        adapter = self._request.adapter
        return (
            _ADAPTER_LOAD_S
            if adapter and name_in(adapter) not in worker.report.loaded_adapters
            else 0
        )

    def _choose_fetch(self, target: Target, prefix: Prefix) -> float:
        """Have the target fetch the prefix if that beats computing it. Returns the time taken."""
        worker, kv_source = target.worker, prefix.kv_source
        if kv_source is None or kv_source is worker or not self._links.is_usable(kv_source, worker):
            return 0
        for blocks in (prefix.coming_blocks, prefix.stored_blocks):
            tokens = (blocks - target.held_blocks) * self._block_tokens
            if tokens <= 0:
                break
            saved_s = self._compute_s(worker, target.held_blocks) - self._compute_s(worker, blocks)
            transfer_s = self._links.transfer_s(kv_source, worker, tokens)
            is_coming = blocks > prefix.stored_blocks
            wait_s = _queue_s(kv_source) if is_coming else 0
            if transfer_s < saved_s and wait_s < saved_s * _FOLLOW_ALLOWANCE:
                target.kv_source, target.source_blocks = kv_source, blocks
                target.source_is_computing = is_coming
                return wait_s + transfer_s
        return 0

    def _compute_s(self, worker: WorkerView, known_blocks: int) -> float:
        start = known_blocks * self._block_tokens
        tokens = self._request.tokens - start
        return worker.prefill_s(tokens, attention_of(start, tokens))

    def _duplicate_s(self, target: Target, prefix_blocks: int) -> float:
        tokens = max(0, prefix_blocks - target.held_blocks) * self._block_tokens
        return _DUPLICATE_PRICE * tokens * target.worker.step_costs.prefill_token_s

    def _streaming_s(self, target: Target, queue_s: float) -> float:
        """What the reply's own steps take, and what it adds to the other streams' steps.

        The objective is per token (TPOT), so its steps are counted as for a reply of mean length:
        a short reply has few tokens over which to spread the prompts that are queued there.
        """
        if (gaps := self._request.reply_tokens - 1) <= 0:
            return 0
        worker, step_costs = target.worker, target.worker.step_costs
        tokens = self._read_tokens(target)
        token_s = max(step_costs.context_token_s, step_costs.step_s / _TOKENS_WORTH_A_STEP)
        queued_steps = max(1, worker.queued_tokens / worker.hello.step_tokens)
        gap_s = step_costs.step_s + token_s * (worker.read_tokens + tokens)
        gap_s += queue_s / max(gaps, queued_steps)
        added_s = gaps * token_s * tokens
        if step_costs.experts_s:
            gap_s += added_experts_s(step_costs, 0, worker.streams + 1)
            # A stream adds the fewest experts to the largest batch. If that counted for more steps
            # than its own gap does, long replies would all gather on the busiest worker.
            steps = min(gaps, self._mean_reply_tokens)
            added_s += steps * added_experts_s(step_costs, worker.streams, 1)
        return self._mean_reply_tokens * gap_s + added_s * worker.requests

    def _read_tokens(self, target: Target) -> int:
        """What the request's context adds to the reading of each of the worker's steps."""
        return self._request.tokens - target.worker.unread_tokens(target.cached_blocks)

    def _coming_gap_s(self, worker: WorkerView, queue_s: float) -> float:
        """The TPOT of the worker's streams once it has computed its queued prompts.

        The measured gap alone lags. Near the objective, where the price is steep, every prompt
        would go to the worker whose gap happened to be lowest, until that gap caught up.
        """
        return _token_gap_s(worker) + queue_s / self._mean_reply_tokens

    def _stream_price(self, gap_s: float) -> float:
        """The cost of delaying streams by a second. It rises near the TPOT objective."""
        used = gap_s * 1e3 / (self._slo.tpot_ms or math.inf)
        return _STREAM_WEIGHT * _urgency(used, _TPOT_MARGIN)

    def _misses_tpot(self, target: Target, gap_s: float, pause_s: float) -> bool:
        """Whether its streams would miss the objective, with this one and a pause that long."""
        if self._slo.tpot_ms is None or not target.worker.requests:
            return False
        step_costs = target.worker.step_costs
        objective_s = self._slo.tpot_ms / 1e3
        if decode_step_s(step_costs, self._request.tokens, streams=1) > objective_s:
            return False
        gap_s += added_experts_s(step_costs, target.worker.streams, 1)
        reading_s = self._read_tokens(target) * step_costs.context_token_s
        gap_s += reading_s + pause_s / self._mean_reply_tokens
        return gap_s > objective_s * (1 - _TPOT_MARGIN)

    def _room_wait_s(self, target: Target) -> float:
        worker, hello = target.worker, target.worker.hello
        if not worker.requests:
            return 0
        growth_blocks = worker.requests * self._mean_reply_tokens / 2 / self._block_tokens
        headroom_blocks = min(growth_blocks, int(_MOST_HEADROOM * hello.total_blocks))
        slots = hello.max_sequences
        if self._request.leaves_reserve:
            # Its own replies, which may be longer than most, must not grow into the reserve.
            growth_blocks = (
                (worker.requests + 1) * self._request.reply_tokens / 2 / self._block_tokens
            )
            headroom_blocks = growth_blocks + _RESERVE * hello.total_blocks
            slots -= math.ceil(_RESERVE * slots)
        lacking = max(
            (target.new_blocks + headroom_blocks - worker.free_blocks) / hello.total_blocks,
            (worker.requests + 1 - slots) / hello.max_sequences,
            0,
        )
        return lacking * turnover_s(worker, self._mean_reply_tokens)


def turnover_s(worker: WorkerView, mean_reply_tokens: float) -> float:
    """How long a full worker takes to free as much room as it has."""
    return mean_reply_tokens * max(_token_gap_s(worker), 1e-6)


def _urgency(used: float, margin: float) -> float:
    """How much more time is worth once that share of an objective has been used up."""
    return 1 / max(1 - used, margin) ** 2


def _token_gap_s(worker: WorkerView) -> float:
    return max(worker.report.token_gap_s, worker.decode_step_s)


def _queue_s(worker: WorkerView) -> float:
    return worker.prefill_s(worker.queued_tokens, worker.queued_attention)
