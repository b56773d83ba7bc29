"""Measures what a router's clients ask of each pool, for the scaling policy. It does no I/O."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from protocol.demand import Backlog, Capacity, Demand, Flow, Member, PoolDemand
from protocol.step_costs import attention_of
from router.control.copy_speed import CopySpeed
from router.dispatch.dispatcher import Dispatcher
from router.fleet.worker_view import WorkerView
from router.placement.request import PlacementRequest
from router.placement.route import Route, Target
from router.settings import Split

# Shorter is too noisy at tens of requests a second, and longer is late.
WINDOW_S = 10
# A reply counts for what it can generate in this long, or one very long reply would look like a
# steady flow of them. The rest of it shows as KV in use.
_HORIZON_S = 30


class PoolKind(NamedTuple):
    role: str
    max_context_tokens: int


class _Span(NamedTuple):
    """What arrived between two readings."""

    began_s: float
    began_cpu_s: float
    work: dict[str, Flow]


class DemandMeter:
    """Charges work to the pool that is meant for it, even when another pool had to take it."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        pools: Mapping[str, PoolKind],
        split: Split,
        clock: Callable[[], float],
        cpu_clock: Callable[[], float] = lambda: 0,
    ) -> None:
        self._dispatcher = dispatcher
        self._pools = dict(sorted(pools.items(), key=lambda pool: pool[1].max_context_tokens))
        roles = {kind.role for kind in pools.values()}
        self._splits = split != "never" and (len(roles) > 1 or "auto" in roles)
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._spans = deque([_Span(clock(), cpu_clock(), {})])
        self._copy_speeds = {name: CopySpeed() for name in pools}
        dispatcher.watch_arrivals(self._on_arrival)

    def read(self) -> Demand:
        """Call it about once a second."""
        now_s, spans = self._clock(), self._spans
        spans.append(_Span(now_s, self._cpu_clock(), {}))
        while now_s - spans[1].began_s >= WINDOW_S:
            spans.popleft()
        # In a new router's first moments, one request would pass for a flood.
        window_s = max(now_s - spans[0].began_s, WINDOW_S)
        workers = {name: self._workers(name) for name in self._pools}
        started = self._started_share()
        held = Backlog(
            streams=started * self._dispatcher.waiting_requests,
            kv_tokens=started * self._dispatcher.waiting_tokens,
        )
        # A request is held at the router only when the workers that would decode it are full.
        fullest = max(self._pools, key=lambda name: self._fullness(name, workers[name]))
        pools = {}
        for name in self._pools:
            flow = Flow()
            for span in spans:
                flow = flow.plus(span.work.get(name, Flow()), 1 / window_s)
            copy_token_s = self._copy_speeds[name].read_token_s(workers[name], now_s)
            pools[name] = PoolDemand(
                flow=flow,
                held=held if name == fullest else Backlog(),
                workers=len(workers[name]),
                requests=sum(each.report.active_requests for each in workers[name]),
                backlog=self._backlog(name, workers[name], started),
                capacity=_capacity(workers[name], copy_token_s) if workers[name] else None,
                members=_members(workers[name]) if self._pools[name].role == "auto" else (),
            )
        return Demand(pools, (spans[-1].began_cpu_s - spans[0].began_cpu_s) / window_s)

    def _on_arrival(self, request: PlacementRequest, route: Route | None) -> None:
        tokens, chosen = request.context_tokens, route.decode if route else None
        decoder = self._pool("decode", tokens, chosen) or self._pool("prefill", tokens, chosen)
        if decoder is None:
            return
        prompt = Flow(request.tokens, attention_of(0, request.tokens))
        steps, shared_tokens, unread_tokens = request.reply_tokens - 1, 0, 0
        if route is not None:
            computing, reader = route.prefill or route.decode, route.decode.worker
            prompt = Flow(computing.tokens, computing.attention)
            steps = min(steps, _HORIZON_S / max(reader.step_costs.step_s, 1e-6))
            shared_tokens = route.decode.cached_blocks * reader.hello.layout.block_tokens
            unread_tokens = reader.unread_tokens(route.decode.cached_blocks)
        context_tokens = request.tokens + steps / 2
        read_tokens, own_tokens = context_tokens - unread_tokens, context_tokens - shared_tokens
        reply = Flow(0, 0, steps, steps * read_tokens, steps * own_tokens)
        work = self._spans[-1].work
        for pool, flow in ((self._prefiller(request, route) or decoder, prompt), (decoder, reply)):
            work[pool] = work.get(pool, Flow()).plus(flow)

    def _prefiller(self, request: PlacementRequest, route: Route | None) -> str | None:
        """None if one more prefill worker would not be given such a prompt."""
        if not self._splits or (route and request.stays_local(route.decode.worker.hello.features)):
            return None
        # The work that a `role: auto` pool is given is its own, in either role.
        own = (route.prefill or route.decode).worker.hello.pool if route else None
        if own in self._pools and self._pools[own].role == "auto":
            return own
        pool = self._pool("prefill", request.tokens + 1, route.prefill if route else None)
        if pool and route and not route.prefill and (holders := self._workers(pool)):
            target = route.decode
            copy_s = self._dispatcher.fleet.links.transfer_s(
                holders[0], target.worker, target.tokens
            )
            if copy_s > target.worker.prefill_s(target.tokens, target.attention):
                return None
        return pool

    def _pool(self, role: str, tokens: int, chosen: Target | None) -> str | None:
        """The chosen worker's pool if it fits, or else the fitting pool of shortest context."""
        roles = (role, "auto") if role == "decode" else (role,)
        fitting = [
            name
            for name, kind in self._pools.items()
            if kind.role in roles and tokens <= kind.max_context_tokens
        ]
        if chosen is not None and chosen.worker.hello.pool in fitting:
            return chosen.worker.hello.pool
        return next(iter(fitting), None)

    def _workers(self, pool: str) -> list[WorkerView]:
        groups = self._dispatcher.fleet.groups.values()
        return [worker for group in groups if group.hello.pool == pool for worker in group.ready]

    def _started_share(self) -> float:
        """Decode workers book room for prompts that are still queued. That is prefill's backlog."""
        reports = [worker.report for worker in self._dispatcher.workers.values()]
        booked_tokens = sum(report.context_tokens for report in reports)
        if not (self._splits and booked_tokens):
            return 1
        return max(0.0, 1 - sum(report.queued_tokens for report in reports) / booked_tokens)

    def _backlog(self, pool: str, workers: list[WorkerView], started_share: float) -> Backlog:
        has_prompts = not self._splits or self._pools[pool].role != "decode"
        return Backlog(
            queued_tokens=has_prompts * sum(each.report.queued_tokens for each in workers),
            queued_attention=has_prompts * sum(each.report.queued_attention for each in workers),
            streams=started_share * sum(each.report.active_requests for each in workers),
            kv_tokens=started_share * sum(map(_claimed_tokens, workers)),
        )

    def _fullness(self, pool: str, workers: list[WorkerView]) -> tuple[bool, float]:
        shares = [
            max(
                1 - each.free_blocks / each.hello.total_blocks,
                each.requests / each.hello.max_sequences,
            )
            for each in _decoders_or_all(workers)
        ]
        return self._pools[pool].role != "prefill", min(shares, default=0)


def _claimed_tokens(worker: WorkerView) -> int:
    blocks = worker.report.used_blocks + worker.report.wanted_blocks
    return blocks * worker.hello.layout.block_tokens


def _decoders_or_all(workers: list[WorkerView]) -> list[WorkerView]:
    return [each for each in workers if each.hello.role == "decode"] or workers


def _members(workers: list[WorkerView]) -> tuple[Member, ...]:
    return tuple(Member(each.id, each.hello.role, each.requests) for each in workers)


def _capacity(workers: list[WorkerView], copy_token_s: float) -> Capacity:
    worker = _decoders_or_all(workers)[0]
    hello, step_costs = worker.hello, worker.step_costs
    return Capacity(
        step_s=step_costs.step_s,
        context_token_s=step_costs.context_token_s,
        prefill_token_s=step_costs.prefill_token_s,
        attention_s=step_costs.attention_s,
        step_tokens=hello.step_tokens,
        max_sequences=hello.max_sequences,
        kv_tokens=hello.total_blocks * hello.layout.block_tokens,
        copy_token_s=copy_token_s,
        experts_s=step_costs.experts_s,
        expert_fraction=step_costs.expert_fraction,
    )
