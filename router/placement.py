"""Chooses the workers for a request: filter, score, pick. It changes nothing."""

import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from protocol.block_keys import blocks_for
from protocol.worker_pb2 import Feature
from router.settings import Policy, Split
from router.worker_view import WorkerView


@dataclass(frozen=True, slots=True)
class Need:
    """What placement must know of a request."""

    # The prompt, and whatever has been generated.
    tokens: int
    # The longest that it can get.
    context_tokens: int
    keys: Sequence[int]
    features: Collection[Feature] = ()
    adapter: str = ""


@dataclass(frozen=True, slots=True)
class Choice:
    worker: WorkerView
    uncached_tokens: int
    new_blocks: int


@dataclass(frozen=True, slots=True)
class Route:
    # None if the decode worker computes the prompt itself.
    prefill: Choice | None
    decode: Choice


class Placement:
    def __init__(self, policy: Policy, split: Split, block_tokens: int, rng: random.Random) -> None:
        self._policy = policy
        self._split = split
        self._block_tokens = block_tokens
        self._rng = rng
        self._turns = {"prefill": 0, "decode": 0}

    def route(self, need: Need, workers: Iterable[WorkerView]) -> Route | None:
        """None if none of the workers can serve the request."""
        able = [worker for worker in workers if _offers(worker, need)]
        decoders = _decoders(able, need)
        if not decoders:
            return None
        prefillers = [
            worker
            for worker in able
            if worker.hello.role == "prefill" and need.tokens < worker.hello.max_context_tokens
        ]
        if self._split == "always" and prefillers and decoders[0].hello.role == "decode":
            decode = self._pick("decode", decoders, need, _decode_cost)
            paired = [
                each for each in prefillers if each.hello.layout == decode.worker.hello.layout
            ]
            prefill = self._pick("prefill", paired, need, _prefill_cost) if paired else None
            return Route(prefill, decode)
        return Route(None, self._pick("decode", decoders, need, _unsplit_cost))

    def reader(self, need: Need, workers: Iterable[WorkerView]) -> Choice | None:
        """A decode worker for KV that exists already."""
        decoders = _decoders([worker for worker in workers if _offers(worker, need)], need)
        return self._pick("decode", decoders, need, _decode_cost) if decoders else None

    def _pick(
        self, stage: str, workers: list[WorkerView], need: Need, cost: Callable[[Choice], float]
    ) -> Choice:
        if self._policy == "round_robin":
            self._turns[stage] += 1
            return self._consider(workers[self._turns[stage] % len(workers)], need)
        # Shuffled, so that routers with the same view do not all break a tie the same way.
        self._rng.shuffle(workers)
        if self._policy == "least_loaded":
            return self._consider(min(workers, key=lambda worker: worker.requests), need)
        choices = [self._consider(worker, need) for worker in workers]
        with_room = [each for each in choices if each.new_blocks <= each.worker.free_blocks]
        if with_room:
            return min(with_room, key=cost)
        return max(choices, key=lambda each: each.worker.free_blocks - each.new_blocks)

    def _consider(self, worker: WorkerView, need: Need) -> Choice:
        cached_blocks = worker.index.cached_blocks(need.keys)
        return Choice(
            worker,
            uncached_tokens=max(1, need.tokens - cached_blocks * self._block_tokens),
            new_blocks=blocks_for(need.tokens + 1, self._block_tokens) - cached_blocks,
        )


def _offers(worker: WorkerView, need: Need) -> bool:
    hello = worker.hello
    return (not need.adapter or need.adapter in hello.adapters) and all(
        feature in hello.features for feature in need.features
    )


def _decoders(workers: list[WorkerView], need: Need) -> list[WorkerView]:
    """The decode workers that fit the request; failing those, any that do."""
    fitting = [each for each in workers if need.context_tokens <= each.hello.max_context_tokens]
    return [each for each in fitting if each.hello.role == "decode"] or fitting


def _prefill_cost(choice: Choice) -> float:
    """Tokens to compute before this request's first is drawn."""
    return choice.worker.queued_tokens + choice.uncached_tokens


def _unsplit_cost(choice: Choice) -> float:
    """The same, weighted by the streams that wait while they are computed."""
    return _prefill_cost(choice) * (choice.worker.requests + 1)


def _decode_cost(choice: Choice) -> float:
    """How full the worker's KV would be; cached blocks need neither room nor a transfer."""
    worker = choice.worker
    return 1 - (worker.free_blocks - choice.new_blocks) / worker.hello.total_blocks
