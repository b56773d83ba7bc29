"""Admission control: starts a request on workers, queues it, or refuses it."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

from protocol.block_keys import block_keys, root_key
from protocol.features import required_features
from protocol.tokens import order_tokens
from router.dispatch.assignments import Assignments
from router.dispatch.open_replies import OpenReplies
from router.dispatch.overload import MAX_WAITING_TOKENS, OverloadDetector, line_wait_s
from router.dispatch.poison_guard import PoisonRequestGuard, recent_failures
from router.dispatch.queue import RequestQueue
from router.dispatch.queue_backoff import QueueBackoff
from router.dispatch.refusals import barred, explain_unplaceable, overloaded
from router.dispatch.request_state import RequestState
from router.dispatch.shares import Shares
from router.fleet.fleet import Fleet
from router.placement.placement import Placement
from router.placement.request import PlacementRequest
from router.placement.route import Route
from router.settings import RouterSpec

# The first token is due within this multiple of its predicted wait, but never before the minimum.
_TIMEOUT_FACTOR = 3
_MIN_TIMEOUT_S = 30


class AdmissionController:
    def __init__(
        self,
        spec: RouterSpec,
        fleet: Fleet,
        placement: Placement,
        assignments: Assignments,
        clock: Callable[[], float],
        isolating: Callable[[RequestState], AbstractContextManager[None]],
    ) -> None:
        """`isolating` ends a request if the work on it raises an exception."""
        self.poison_guard = PoisonRequestGuard(clock)
        # Called with each new request and its best route, even if the request is then refused.
        self.on_arrival: Callable[[PlacementRequest, Route | None], None] = lambda *_: None
        self._spec = spec
        self._fleet = fleet
        self._placement = placement
        self._assignments = assignments
        self._clock = clock
        self._overload = OverloadDetector(spec.settings, spec.slo, clock)
        self._isolating = isolating
        self._open_replies = OpenReplies(fleet, placement)
        self._shares = Shares()
        self.waiting = RequestQueue(self._shares)
        self._backoff = QueueBackoff(
            self.waiting, fleet, clock, lambda: self.waiting.let_in(self._try_start_waiting)
        )
        # First-token deadlines. Without one, a low-priority request could starve on its worker.
        self._token_due_s: dict[RequestState, float] = {}

    def update(self, spec: RouterSpec) -> None:
        self._spec, self._overload.slo = spec, spec.slo

    def admit(self, request: RequestState, *, is_arrival: bool = True) -> None:
        """Take on a new request. Raises RequestError if it is refused.

        A second try is no arrival, or a cold start's worth of requests would pass for a flood.
        """
        order = request.template
        if self.poison_guard.is_barred(order):
            raise barred()
        request.is_open_ended = not order.sampling.max_tokens
        if request.is_open_ended:
            order.sampling.max_tokens = self._open_replies.longest_tokens(request) or max(
                1, self._possible_context_tokens() - order.prompt_tokens
            )
        placement_request = self._placement_request(request)
        route = self._placement.route(placement_request)
        if is_arrival:
            self.on_arrival(placement_request, route)
        if route is None:
            self._admit_unplaceable(request, placement_request)
            return
        kind = self._kind(request, placement_request)
        # A request that workers will schedule ahead of the queue is neither refused nor held.
        hold_s = (
            0
            if self._shares.goes_first(request)
            else self._hold_s(request, route, placement_request, kind)
        )
        if hold_s:
            wait_s = self._overload.max_wait_s(route.decode.worker)
            wait_s *= _TIMEOUT_FACTOR if placement_request.leaves_reserve else 1
            self.waiting.add(request, kind, self._clock(), wait_s)
            self.let_in()
        else:
            self._start(request, route)

    def resume(self, request: RequestState) -> None:
        """Restart or queue a request that has no order on any worker."""
        self._token_due_s.pop(request, None)
        if not self._try_start(request):
            kind = self._kind(request, self._placement_request(request))
            self.waiting.add(request, kind, self._clock(), self._spec.settings.resume_wait_s)

    def place_again(self, request: RequestState) -> None:
        """Restart a request whose order met with a conflict. It was admitted, so it is not held."""
        request.conflicts += 1
        if (route := self.route_now(request)) is None:
            self.resume(request)
        else:
            self._start(request, route)

    def shorten(self, request: RequestState) -> None:
        """Lower an open-ended reply's `max_tokens` if the pool that allowed it has gone."""
        if request.is_open_ended:
            sampling = request.template.sampling
            longest_tokens = self._open_replies.longest_tokens(request)
            if longest_tokens >= max(1, len(request.generated)):
                sampling.max_tokens = min(sampling.max_tokens, longest_tokens)

    def route_now(self, request: RequestState, *, may_split: bool = True) -> Route | None:
        """Where the request would go if it were resumed, even if those workers are full."""
        if request in self.poison_guard and self._fleet.ready_workers < 2:
            return None
        placement_request = self._placement_request(request, may_split)
        if request.held is not None:
            holder = request.held.assignment.worker
            if not holder.is_unresponsive and (
                route := self._placement.reader(placement_request, holder)
            ):
                return route
            self._assignments.release_kv(request)
        return self._placement.route(placement_request)

    def let_in(self) -> None:
        self._backoff.open_in_turn()

    def note_token(self, request: RequestState) -> None:
        self._token_due_s.pop(request, None)

    def take_overdue(self) -> list[RequestState]:
        """The requests that are past their deadlines, for the caller to fail.

        A request that was only waiting for room is sent to a worker's own queue instead, where
        other routers' requests cannot starve it.
        """
        now_s = self._clock()
        overdue = [request for request, due_s in self._token_due_s.items() if due_s <= now_s]
        for request in self.waiting.overdue(now_s):
            with self._isolating(request):
                route = (
                    None
                    if self._leaves_reserve(request)
                    else self.route_now(request, may_split=False)
                )
                if route is None:
                    overdue.append(request)
                else:
                    self.waiting.discard(request)
                    self._start(request, route)
        return overdue

    def forget(self, request: RequestState) -> None:
        self.waiting.discard(request)
        self.poison_guard.discard(request)
        self._shares.discard(request)
        self._token_due_s.pop(request, None)

    def _hold_s(
        self,
        request: RequestState,
        route: Route,
        placement_request: PlacementRequest,
        kind: Hashable,
    ) -> float:
        """How long a new request must wait here. Raises RequestError if that is too long."""
        hold_s = route.hold_s
        requests, tokens = self.waiting.waiting_for(kind)
        if requests:
            decoders, replies = self._placement.decoders(placement_request), self._placement.replies
            computing = route.prefill or route.decode
            hold_s += max(
                line_wait_s(route, decoders, requests, tokens, replies.mean_tokens),
                tokens
                * computing.worker.step_costs.prefill_token_s
                / self._placement.prefill_workers(placement_request),
            )
        is_full = hold_s > 0 and self.waiting.tokens > MAX_WAITING_TOKENS
        if is_full or (request.may_be_refused and self._overload.refuses(route, hold_s, kind)):
            raise overloaded(route.wait_s + hold_s)
        return hold_s

    def _admit_unplaceable(
        self, request: RequestState, placement_request: PlacementRequest
    ) -> None:
        groups = self._fleet.groups.values()
        error = explain_unplaceable(request, self._fleet, self._possible_context_tokens())
        # A worker that is silent may only be held up, and speak again in a moment.
        may_recover = any(each.state == "silent" for group in groups for each in group.members)
        if error.status != 503 or not may_recover or self.waiting.tokens > MAX_WAITING_TOKENS:
            raise error
        wait_s = self._overload.max_wait_s(None)
        self.waiting.add(request, self._kind(request, placement_request), self._clock(), wait_s)

    def _possible_context_tokens(self) -> int:
        """A request is not called too long for a pool that may only be starting."""
        spec, hellos = self._spec, [group.hello for group in self._fleet.known()]
        unknown = spec.pools.keys() - {hello.pool for hello in hellos}
        contexts = [hello.max_context_tokens for hello in hellos]
        contexts += [
            spec.pool_context_tokens.get(name, spec.max_context_tokens) for name in unknown
        ]
        return max(contexts, default=0)

    def _try_start_waiting(self, request: RequestState) -> bool:
        """True if the request can leave the queue, because it has started or failed."""
        with self._isolating(request):
            return self._try_start(request)
        return True

    def _try_start(self, request: RequestState) -> bool:
        route = self.route_now(request)
        # A stream waits for room on the worker, which lets it in before any new prompt.
        if route is None or (route.hold_s and not request.generated):
            # Workers that refused the request are considered again at the next try.
            request.avoid.clear()
            return False
        self._start(request, route)
        return True

    def _start(self, request: RequestState, route: Route) -> None:
        if not request.generated:
            first = route.prefill or route.decode
            request.template.reused_blocks = self._fleet.evicted.reused_blocks(
                request.keys, max(first.held_blocks, first.source_blocks)
            )
        self._assignments.start(request, route)
        self._shares.add(request)
        request.was_started = True
        if not request.generated:
            wait_s = self._overload.max_wait_s(route.decode.worker) + route.wait_s
            timeout_s = max(_TIMEOUT_FACTOR * (wait_s + route.own_s), _MIN_TIMEOUT_S)
            self._token_due_s[request] = self._clock() + timeout_s

    def _leaves_reserve(self, request: RequestState) -> bool:
        has_rivals = len(self._spec.tenants) > 1
        return (
            has_rivals and not request.generated and self._shares.is_heavy(request.template.tenant)
        )

    def _kind(self, request: RequestState, placement_request: PlacementRequest) -> Hashable:
        if recent_failures(request):
            # It may have to avoid workers that others can use, so it must not block their queue.
            return request
        groups = self._fleet.groups.values()
        return frozenset(
            (group.hello.pool, group.hello.layout.revision)
            for group in groups
            if placement_request.is_met_by(group)
            and placement_request.context_tokens <= group.hello.max_context_tokens
        )

    def _placement_request(self, request: RequestState, may_split: bool = True) -> PlacementRequest:
        order, block_tokens = request.template, self._spec.block_tokens
        sampling = order.sampling
        tokens = order.prompt_tokens + len(request.generated)
        if tokens // block_tokens > len(request.keys):
            whole = order_tokens(order)
            whole.extend(request.generated)
            parent = request.keys[-1] if request.keys else root_key(order.cache_salt, order.adapter)
            unhashed = whole[len(request.keys) * block_tokens :]
            request.keys = request.keys + block_keys(unhashed, block_tokens, parent)
        left_tokens = sampling.max_tokens - len(request.generated)
        room_tokens, reply_tokens = left_tokens, float(left_tokens)
        if request.is_open_ended:
            room_tokens = self._open_replies.room_tokens(request, left_tokens)
        if sampling.stop_token_ids:
            reply_tokens = min(left_tokens, max(2, self._placement.replies.mean_tokens))
        is_scored = sampling.prompt_logprobs and not request.generated
        return PlacementRequest(
            tokens=tokens,
            context_tokens=tokens + room_tokens,
            keys=[] if is_scored else request.keys[: (tokens - 1) // block_tokens],
            reply_tokens=reply_tokens,
            features=required_features(order),
            adapter=order.adapter,
            model=request.model,
            avoid=request.avoid
            | self.poison_guard.workers_to_avoid(request, self._fleet.workers.values()),
            may_split=may_split and request not in self.poison_guard,
            leaves_reserve=self._leaves_reserve(request),
        )
