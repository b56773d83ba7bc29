"""Gets a job onto workers: now, after a wait, or never."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

from protocol.block_keys import block_keys, root_key
from protocol.features import required_features
from protocol.tokens import order_tokens
from router.dispatch.assignments import Legs
from router.dispatch.open_replies import OpenReplies
from router.dispatch.overload import MAX_WAITING_TOKENS, Admission, line_wait_s
from router.dispatch.poison_guard import Suspects, recent_failures
from router.dispatch.queue import WaitingRoom
from router.dispatch.queue_backoff import Turnstile
from router.dispatch.refusals import barred, explain_unplaceable, overloaded
from router.dispatch.request_state import Job
from router.dispatch.shares import Shares
from router.fleet.fleet import Fleet
from router.placement.placement import Placement
from router.placement.request import Need
from router.placement.route import Route
from router.settings import RouterSpec

# A worker gets this many times the forecast for a first token, and never less than the second.
_PATIENCE = 3
_LEAST_PATIENCE_S = 30


class Starter:
    def __init__(
        self,
        spec: RouterSpec,
        fleet: Fleet,
        placement: Placement,
        legs: Legs,
        clock: Callable[[], float],
        isolating: Callable[[Job], AbstractContextManager[None]],
    ) -> None:
        """`isolating` ends a job if the work on it raises an exception."""
        self.suspects = Suspects(clock)
        # Told of each new request and its best route, whether it is then refused or not.
        self.on_arrival: Callable[[Need, Route | None], None] = lambda need, route: None
        self._spec = spec
        self._fleet = fleet
        self._placement = placement
        self._legs = legs
        self._clock = clock
        self._admission = Admission(spec.settings, spec.slo, clock)
        self._isolating = isolating
        self._open_replies = OpenReplies(fleet, placement)
        self._shares = Shares()
        self.waiting = WaitingRoom(self._shares)
        self._turnstile = Turnstile(
            self.waiting, fleet, clock, lambda: self.waiting.let_in(self._try_start_waiting)
        )
        # For jobs that are on workers and await their first token. A low priority might never.
        self._token_due_s: dict[Job, float] = {}

    def admit(self, job: Job) -> None:
        """Take on a new job. Raises RequestError if it is refused."""
        order = job.template
        if self.suspects.is_barred(order):
            raise barred()
        job.is_open_ended = not order.sampling.max_tokens
        if job.is_open_ended:
            order.sampling.max_tokens = self._open_replies.longest_tokens(job) or max(
                1, self._possible_context_tokens() - order.prompt_tokens
            )
        need = self._need(job)
        route = self._placement.route(need)
        self.on_arrival(need, route)
        if route is None:
            self._admit_unplaceable(job, need)
            return
        kind = self._kind(job, need)
        # The queue is no reason to refuse or hold back one that every worker will take first.
        hold_s = 0 if self._shares.goes_first(job) else self._judge(job, route, need, kind)
        if hold_s:
            wait_s = self._admission.max_wait_s(route.decode.worker)
            wait_s *= _PATIENCE if need.leaves_reserve else 1
            self.waiting.add(job, kind, self._clock(), wait_s)
            self.let_in()
        else:
            self._start(job, route)

    def resume(self, job: Job) -> None:
        """Carry on a job that has no order on any worker."""
        self._token_due_s.pop(job, None)
        if not self._try_start(job):
            kind = self._kind(job, self._need(job))
            self.waiting.add(job, kind, self._clock(), self._spec.settings.resume_wait_s)

    def shorten(self, job: Job) -> None:
        """Lower an open reply's limit, if the pool that it was set by has gone."""
        if job.is_open_ended:
            sampling, longest_tokens = job.template.sampling, self._open_replies.longest_tokens(job)
            if longest_tokens >= max(1, len(job.generated)):
                sampling.max_tokens = min(sampling.max_tokens, longest_tokens)

    def route_now(self, job: Job, *, may_split: bool = True) -> Route | None:
        """Where the job would go if it were resumed, room or no room."""
        if job in self.suspects and self._fleet.ready_workers < 2:
            return None
        need = self._need(job, may_split)
        if job.held is not None:
            holder = job.held.leg.worker
            if not holder.is_unresponsive and (route := self._placement.reader(need, holder)):
                return route
            self._legs.release_kv(job)
        return self._placement.route(need)

    def let_in(self) -> None:
        self._turnstile.open_in_turn()

    def note_token(self, job: Job) -> None:
        self._token_due_s.pop(job, None)

    def take_overdue(self) -> list[Job]:
        """Those that have waited in vain. One that has only waited for room goes to a worker,
        where its turn comes whatever other routers send."""
        now_s = self._clock()
        overdue = [job for job, due_s in self._token_due_s.items() if due_s <= now_s]
        for job in self.waiting.overdue(now_s):
            with self._isolating(job):
                route = None if self._leaves_reserve(job) else self.route_now(job, may_split=False)
                if route is None:
                    overdue.append(job)
                else:
                    self.waiting.discard(job)
                    self._start(job, route)
        return overdue

    def forget(self, job: Job) -> None:
        self.waiting.discard(job)
        self.suspects.discard(job)
        self._shares.discard(job)
        self._token_due_s.pop(job, None)

    def _judge(self, job: Job, route: Route, need: Need, kind: Hashable) -> float:
        """How long a new job will have to wait here. Raises RequestError if that is too long."""
        hold_s = route.hold_s
        jobs, tokens = self.waiting.waiting_for(kind)
        if jobs:
            decoders, replies = self._placement.decoders(need), self._placement.replies
            computing = route.prefill or route.decode
            hold_s += max(
                line_wait_s(route, decoders, jobs, tokens, replies.mean_tokens),
                tokens
                * computing.worker.pace.prefill_token_s
                / self._placement.prefill_workers(need),
            )
        is_full = hold_s > 0 and self.waiting.tokens > MAX_WAITING_TOKENS
        if is_full or (job.may_be_refused and self._admission.refuses(route, hold_s, kind)):
            raise overloaded(route.wait_s + hold_s)
        return hold_s

    def _admit_unplaceable(self, job: Job, need: Need) -> None:
        groups = self._fleet.groups.values()
        error = explain_unplaceable(job, self._fleet, self._possible_context_tokens())
        # A worker that is silent may only be held up, and speak again in a moment.
        may_recover = any(each.state == "silent" for group in groups for each in group.members)
        if error.status != 503 or not may_recover or self.waiting.tokens > MAX_WAITING_TOKENS:
            raise error
        wait_s = self._admission.max_wait_s(None)
        self.waiting.add(job, self._kind(job, need), self._clock(), wait_s)

    def _possible_context_tokens(self) -> int:
        """A request is not called too long for a pool that may only be starting."""
        spec, hellos = self._spec, [group.hello for group in self._fleet.known()]
        unknown = spec.pools.keys() - {hello.pool for hello in hellos}
        contexts = [hello.max_context_tokens for hello in hellos]
        contexts += [
            spec.pool_context_tokens.get(name, spec.max_context_tokens) for name in unknown
        ]
        return max(contexts, default=0)

    def _try_start_waiting(self, job: Job) -> bool:
        """True if it waits no more."""
        with self._isolating(job):
            return self._try_start(job)
        return True

    def _try_start(self, job: Job) -> bool:
        route = self.route_now(job)
        # A stream waits for room on the worker, which lets it in before any new prompt.
        if route is None or (route.hold_s and not job.generated):
            # Whoever refused it gets another chance at the next try.
            job.avoid.clear()
            return False
        self._start(job, route)
        return True

    def _start(self, job: Job, route: Route) -> None:
        self._legs.start(job, route)
        self._shares.add(job)
        job.was_started = True
        if not job.generated:
            wait_s = self._admission.max_wait_s(route.decode.worker) + route.wait_s
            patience_s = max(_PATIENCE * (wait_s + route.own_s), _LEAST_PATIENCE_S)
            self._token_due_s[job] = self._clock() + patience_s

    def _leaves_reserve(self, job: Job) -> bool:
        has_rivals = len(self._spec.tenants) > 1
        return has_rivals and not job.generated and self._shares.is_heavy(job.template.tenant)

    def _kind(self, job: Job, need: Need) -> Hashable:
        if recent_failures(job):
            # It may have to pass over workers that would do for any other.
            return job
        groups = self._fleet.groups.values()
        return frozenset(
            (group.hello.pool, group.hello.layout.revision)
            for group in groups
            if need.is_met_by(group) and need.context_tokens <= group.hello.max_context_tokens
        )

    def _need(self, job: Job, may_split: bool = True) -> Need:
        order, block_tokens = job.template, self._spec.block_tokens
        sampling = order.sampling
        tokens = order.prompt_tokens + len(job.generated)
        if tokens // block_tokens > len(job.keys):
            whole = order_tokens(order)
            whole.extend(job.generated)
            parent = job.keys[-1] if job.keys else root_key(order.cache_salt, order.adapter)
            unhashed = whole[len(job.keys) * block_tokens :]
            job.keys = job.keys + block_keys(unhashed, block_tokens, parent)
        left_tokens = sampling.max_tokens - len(job.generated)
        room_tokens, reply_tokens = left_tokens, float(left_tokens)
        if job.is_open_ended:
            room_tokens = self._open_replies.room_tokens(job, left_tokens)
        if sampling.stop_token_ids:
            reply_tokens = min(left_tokens, max(2, self._placement.replies.mean_tokens))
        is_scored = sampling.prompt_logprobs and not job.generated
        return Need(
            tokens=tokens,
            context_tokens=tokens + room_tokens,
            keys=[] if is_scored else job.keys[: (tokens - 1) // block_tokens],
            reply_tokens=reply_tokens,
            features=required_features(order),
            adapter=order.adapter,
            model=job.model,
            avoid=job.avoid | self.suspects.workers_to_avoid(job, self._fleet.workers.values()),
            may_split=may_split and job not in self.suspects,
            leaves_reserve=self._leaves_reserve(job),
        )
