"""Shares one GPU budget among pools that together want more."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.autoscaling.rules import Size

# Moving a GPU costs a cold start, so the pool that gives it up must be left with at most this
# fraction of the receiving pool's load per replica.
_MOVE_MARGIN = 0.8


@dataclass(frozen=True)
class Claim:
    size: Size
    wish: int
    worker_gpus: float
    # Current and recent peak load, in fully busy workers.
    usage: float
    peak: float
    is_stalled: bool = False
    model: str = ""


def share_gpus(claims: Mapping[str, Claim], budget: float) -> dict[str, int]:
    """From the current sizes, give each next replica to the pool with most load per replica."""
    counts = {
        name: max(claim.size.min_replicas, min(claim.wish, claim.size.target))
        if claim.worker_gpus
        else claim.wish
        for name, claim in claims.items()
    }
    # The budget may have been lowered, or a minimum raised.
    counts = _fit(claims, counts, budget, None, math.inf) or counts
    wanting = [name for name in claims if counts[name] < claims[name].wish]
    while wanting:
        name = max(wanting, key=lambda each: _strain(claims[each].usage, counts[each]))
        claim = claims[name]
        limit = -1 if claim.is_stalled else _MOVE_MARGIN * _strain(claim.usage, counts[name])
        grown = _fit(claims, counts | {name: counts[name] + 1}, budget, name, limit)
        if grown is None or grown[name] == claim.wish:
            wanting.remove(name)
        # A pool that has just given up a replica does not gain one in the same round.
        wanting = [each for each in wanting if (grown or counts)[each] >= counts[each]]
        counts = grown or counts
    return counts


def _fit(
    claims: Mapping[str, Claim],
    counts: dict[str, int],
    budget: float,
    taker: str | None,
    most_strain: float,
) -> dict[str, int] | None:
    """Take replicas from the least loaded pools. None if that cannot meet the budget."""
    counts = dict(counts)
    is_waking = taker is not None and _replicas_of(claims[taker].model, claims, counts) == 1
    while round(sum(counts[name] * claims[name].worker_gpus for name in claims), 6) > budget:
        losses = {
            name: _strain_without_one(claim, counts[name])
            for name, claim in claims.items()
            if name != taker and claim.worker_gpus and counts[name] > claim.size.min_replicas
        }
        if is_waking:
            losses |= {
                name: _loss_to_waking_model(name, claims, counts)
                for name, loss in losses.items()
                if loss == math.inf
            }
        giver = min(losses, key=losses.__getitem__, default=None)
        if giver is None or losses[giver] > most_strain:
            return None
        if taker is not None and losses[giver] == math.inf:
            return None
        counts[giver] -= 1
    return counts


def _strain_without_one(claim: Claim, count: int) -> float:
    # Keep one pending replica of a stalled pool, so that Ray goes on asking for its node.
    if claim.is_stalled and count > claim.size.running + 1:
        return 0
    return _strain(claim.peak, count - 1)


def _loss_to_waking_model(
    name: str, claims: Mapping[str, Claim], counts: Mapping[str, int]
) -> float:
    """A pool's last replica is normally kept until its recent peak has passed. Requests that have
    no worker at all may take it sooner, if it is idle or its model has another worker."""
    claim = claims[name]
    if not claim.usage:
        return 0
    if (others := _replicas_of(claim.model, claims, counts) - 1) == 0:
        return math.inf
    # Of a model's pools, the least used goes first.
    return claim.usage / others


def _replicas_of(model: str, claims: Mapping[str, Claim], counts: Mapping[str, int]) -> int:
    return sum(
        counts[n] for n, claim in claims.items() if claim.model == model and claim.worker_gpus
    )


def _strain(usage: float, replicas: int) -> float:
    return usage / replicas if replicas else math.inf if usage else 0
