"""Chooses a request's route: filter the workers, predict each one's cost, pick the cheapest."""

import random
from collections.abc import Sequence

from protocol.worker_pb2 import FEATURE_FETCH
from router.fleet.fleet import Fleet
from router.fleet.group import Group
from router.fleet.worker_view import WorkerView
from router.placement.cost_model import CostModel, Prefill, Prefix
from router.placement.reply_lengths import ReplyLengths
from router.placement.request import PlacementRequest
from router.placement.route import Route
from router.settings import SloSettings, Split

# In a larger group, the best of this many at random is nearly as good as the best of all.
_SAMPLED_WORKERS = 16
_SAMPLED_IN_VAST_GROUP = 8
_SAMPLED_HOLDERS = 4
# Keeps short requests out of a pool that is there for long ones, unless their own is much busier.
_LONG_POOL_PRICE_S = 0.5

Holders = dict[Group, tuple[int, list[WorkerView]]]


class Placement:
    """The `kv` policy: KV-cache-aware routing. Other policies override `_shortlist`."""

    fetches_prefixes = True

    def __init__(
        self, fleet: Fleet, split: Split, slo: SloSettings, block_tokens: int, rng: random.Random
    ) -> None:
        self.replies = ReplyLengths()
        self._fleet = fleet
        self._split = split
        self.slo = slo
        self._block_tokens = block_tokens
        self._rng = rng

    def decoders(self, request: PlacementRequest) -> list[Group]:
        """The decode groups that can serve the request; failing those, any that can."""
        fitting = [
            group
            for group in self._eligible(request)
            if request.context_tokens <= group.hello.max_context_tokens
        ]
        return [group for group in fitting if group.hello.role == "decode"] or fitting

    def prefill_workers(self, request: PlacementRequest) -> int:
        """How many workers share the computing of such prompts."""
        able = self._eligible(request)
        counts = [
            sum(len(group.ready) for group in able if group.hello.role == role)
            for role in ("prefill", "decode")
        ]
        return {"always": counts[0], "never": counts[1], "auto": 0}[self._split] or sum(counts)

    def route(self, request: PlacementRequest) -> Route | None:
        """None if no ready worker can serve the request."""
        if not (decoders := self.decoders(request)):
            return None
        cost_model = self._cost_model(request)
        holders = {
            g: g.deepest_holders(request.keys, self._rng) for g in self._fleet.groups.values()
        }
        listed = self._shortlist(request, decoders, holders)
        routes: list[Route] = []
        if self._split != "never" and request.may_split and decoders[0].hello.role == "decode":
            routes = self._remote_routes(request, cost_model, holders, listed)
        if not routes or self._split == "auto":
            for group, workers in listed.items():
                prefix = self._prefix(request, group, holders)
                routes += [cost_model.local(worker, prefix) for worker in workers]
        shortest = min(group.hello.max_context_tokens for group in decoders)
        for route in routes:
            if route.decode.worker.hello.max_context_tokens > shortest:
                route.cost_s += _LONG_POOL_PRICE_S
        best = min(routes, key=Route.rank)
        best.least_wait_s = min(r.wait_s for r in routes if r.room_wait_s == best.room_wait_s)
        return best

    def reader(self, request: PlacementRequest, holder: WorkerView) -> Route | None:
        """A worker to decode from KV that `holder` has ready. None if none can read it."""
        groups = [g for g in self.decoders(request) if g.hello.layout == holder.hello.layout]
        listed = self._shortlist(request, groups, {}) if groups else {}
        cost_model = self._cost_model(request)
        routes = [
            cost_model.reader(worker)
            for workers in listed.values()
            for worker in workers
            if self._fleet.links.is_usable(holder, worker)
        ]
        return min(routes, key=Route.rank, default=None)

    def _shortlist(
        self, request: PlacementRequest, groups: Sequence[Group], holders: Holders
    ) -> dict[Group, list[WorkerView]]:
        """The candidate workers to score, shuffled so that routers do not break ties alike."""
        listed = {}
        for group in groups:
            ready = allowed(group.ready, request)
            most = _SAMPLED_IN_VAST_GROUP if group.is_vast else _SAMPLED_WORKERS
            workers = self._rng.sample(ready, min(len(ready), most))
            if len(workers) < len(ready) and group in holders:
                best = holders[group][1]
                sampled = self._rng.sample(best, min(len(best), _SAMPLED_HOLDERS))
                workers += [each for each in allowed(sampled, request) if each.state == "ready"]
            listed[group] = workers
        return listed

    def _remote_routes(
        self,
        request: PlacementRequest,
        cost_model: CostModel,
        holders: Holders,
        listed: dict[Group, list[WorkerView]],
    ) -> list[Route]:
        """Disaggregated routes from the best prefill worker that reaches a listed decode worker."""
        groups = [group for group in self._eligible(request) if group.hello.role == "prefill"]
        groups = [group for group in groups if not request.stays_local(group.features)]
        prefills: list[Prefill] = []
        for group, workers in (self._shortlist(request, groups, holders) if groups else {}).items():
            prefix = self._prefix(request, group, holders)
            prefills += [cost_model.prefill(worker, prefix) for worker in workers]
        shortest = min((group.hello.max_context_tokens for group in groups), default=0)
        for prefill in prefills:
            if prefill.target.worker.hello.max_context_tokens > shortest:
                prefill.cost_s += _LONG_POOL_PRICE_S
        # The copy that a hand-off makes is not priced, but a second one among decode workers is.
        decode_prefix = Prefix(max(holders[group][0] for group in listed))
        any_reader = next(iter(listed.values()))[0]

        def rank(prefill: Prefill) -> tuple[bool, bool, float]:
            target = prefill.target
            link_s = self._fleet.links.transfer_s(target.worker, any_reader, request.tokens)
            return (
                target.new_blocks > target.worker.free_blocks,
                prefill.misses_ttft,
                prefill.cost_s + link_s,
            )

        for prefill in sorted(prefills, key=rank):
            holder = prefill.target.worker
            routes = [
                cost_model.remote(prefill, worker, decode_prefix)
                for group, workers in listed.items()
                if group.hello.layout == holder.hello.layout
                for worker in workers
                if self._fleet.links.is_usable(holder, worker)
            ]
            if routes:
                return routes
        return []

    def _prefix(self, request: PlacementRequest, reader: Group, holders: Holders) -> Prefix:
        prefix = Prefix(holders[reader][0])
        if not self.fetches_prefixes or FEATURE_FETCH not in reader.features:
            return prefix
        for group, (held_blocks, workers) in holders.items():
            if workers and group.hello.layout == reader.hello.layout:
                # At random among equals, so that no one link carries a popular prefix.
                for kv_source in self._rng.sample(workers, min(len(workers), _SAMPLED_HOLDERS)):
                    # A peer can fetch only blocks in device memory, not those in the host tier.
                    blocks = kv_source.index.cached_blocks(request.keys, guess=held_blocks)
                    stored_blocks = kv_source.index.stored_blocks(request.keys, blocks)
                    if (blocks, stored_blocks) > (prefix.coming_blocks, prefix.stored_blocks):
                        prefix.kv_source = kv_source
                        prefix.coming_blocks, prefix.stored_blocks = blocks, stored_blocks
        return prefix

    def _eligible(self, request: PlacementRequest) -> list[Group]:
        groups = self._fleet.groups.values()
        return [
            group for group in groups if request.is_met_by(group) and allowed(group.ready, request)
        ]

    def _cost_model(self, request: PlacementRequest) -> CostModel:
        links, mean_tokens = self._fleet.links, self.replies.mean_tokens
        return CostModel(request, self._block_tokens, links, self.slo, mean_tokens)


def allowed(workers: list[WorkerView], request: PlacementRequest) -> list[WorkerView]:
    return [each for each in workers if each.id not in request.avoid] if request.avoid else workers
