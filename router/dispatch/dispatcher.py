r"""Each request's next step: commands out, frames in. It does no I/O.

    admitted -> (waiting) -> prefill assignment -> KV held -> decode assignment -> ended
                        \________ local prefill ______/

An assignment that is refused or lost is followed by another, from the tokens so far.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from protocol import worker_pb2 as pb
from protocol.errors import RequestError
from protocol.logs import log_internal_error
from router.dispatch.admission import AdmissionController
from router.dispatch.assignments import Assignments
from router.dispatch.refusals import internal_error, overloaded, worker_failed
from router.dispatch.request_state import Assignment, FinishReason, HeldKv, RequestState
from router.dispatch.wake_queue import WakeQueue
from router.fleet.absent_pools import AbsentPools
from router.fleet.fleet import Fleet
from router.fleet.tokenizers import Tokenizers
from router.fleet.worker_view import WorkerView
from router.placement.baselines import POLICIES
from router.placement.placement import Placement
from router.placement.request import PlacementRequest
from router.placement.route import Route
from router.settings import RouterSpec

# How often `tick` is to be called.
TICK_S = 0.25
# A stream with nowhere else to go waits this long for its unresponsive worker to recover.
_RECOVERY_S = 30


class Dispatcher:
    def __init__(
        self,
        spec: RouterSpec,
        clock: Callable[[], float],
        rng: random.Random,
        policy: type[Placement] | None = None,
        tokenizers: Tokenizers | None = None,
    ) -> None:
        absent = AbsentPools(spec.pools, spec.settings.resume_wait_s, clock)
        self.fleet = fleet = Fleet(clock, tokenizers, absent)
        self.workers = fleet.workers
        policy = policy or POLICIES[spec.settings.policy]
        self.placement = policy(fleet, spec.settings.split, spec.slo, spec.block_tokens, rng)
        self._clock = clock
        self._assignments = Assignments(fleet.links, spec.slo, rng)
        self._admission = AdmissionController(
            spec, fleet, self.placement, self._assignments, clock, self._isolating
        )
        self.waking = WakeQueue(fleet, spec.settings.wake_timeout_s, clock)

    def update(self, spec: RouterSpec) -> None:
        """Takes a new SLO and new tenants. Requests that have been placed keep their deadlines."""
        self.placement.slo = self._assignments.slo = spec.slo
        self._admission.update(spec)

    @property
    def waiting_requests(self) -> int:
        return len(self._admission.waiting) + len(self.waking)

    @property
    def waiting_tokens(self) -> int:
        return self._admission.waiting.tokens + self.waking.tokens

    def watch_arrivals(self, on_arrival: Callable[[PlacementRequest, Route | None], None]) -> None:
        self._admission.on_arrival = on_arrival

    @property
    def open_orders(self) -> int:
        return len(self._assignments.request_of)

    # ---- From clients ----

    def submit(self, request: RequestState) -> None:
        self._admit(request, None)

    def _admit(self, request: RequestState, wake_deadline_s: float | None) -> None:
        """`wake_deadline_s` is given only for a request that has waited for the model to wake."""
        try:
            self._admission.admit(request, is_arrival=wake_deadline_s is None)
        except RequestError as error:
            if not self.waking.hold(request, error, wake_deadline_s):
                self._fail(request, error)
        except Exception as error:
            self._abort(request, error)

    def cancel(self, request: RequestState) -> None:
        """Stop the request's work wherever it is. Harmless on a request that has ended."""
        self._cancel_assignments(request)
        self._assignments.release_kv(request)
        self._admission.forget(request)
        self.waking.discard(request)

    # ---- From the clock ----

    def tick(self) -> None:
        self.fleet.tick(TICK_S)
        for worker, since_s in list(self.fleet.to_vacate.items()):
            is_given_up = worker.is_unresponsive and self._clock() - since_s > _RECOVERY_S
            self._vacate(worker, at_any_cost=is_given_up)
        self._admission.let_in()
        self.waking.retry(self._admit)
        for request in self.waking.overdue():
            self._fail(request, self.waking.timeout_error())
        for request in self._admission.take_overdue():
            was_broken = request.generated or request.failures
            self._fail(
                request,
                worker_failed("it was interrupted, and no other worker could resume it in time")
                if was_broken
                else overloaded(),
            )

    # ---- From workers ----

    def add_worker(self, first: pb.Frame, send: Callable[[pb.Command], None]) -> WorkerView:
        """Pass its first frame to `on_frame` as well."""
        return self.fleet.add(first, send)

    def remove_worker(self, worker: WorkerView) -> None:
        self.fleet.remove(worker)
        self._vacate(worker, at_any_cost=True)

    def on_frame(self, worker: WorkerView, frame: pb.Frame) -> None:
        had_requests = worker.report.active_requests
        self.fleet.update(worker, frame)
        requests = self._assignments.request_of
        for order_id in frame.accepted_drafts:
            if (request := requests.get(order_id)) is not None:
                request.trace.accepted_draft_tokens += 1
        # These loops do not use `_isolating`, which would add several calls to each token.
        for start in frame.starts:
            if (request := requests.get(start.order_id)) is not None:
                try:
                    self._on_start(request, start)
                except Exception as error:
                    self._abort(request, error)
        # Lists, which are quicker to go through than protobuf's own containers.
        tokens = frame.token_ids[:]
        logprobs: list[pb.TokenLogprobs | None] = [None] * len(tokens)
        for each in frame.logprobs:
            logprobs[each.token_index] = each
        for order_id, token, scores in zip(frame.order_ids[:], tokens, logprobs, strict=True):
            if (request := requests.get(order_id)) is not None:
                request.generated.append(token)
                try:
                    request.listener.on_token(token, scores)
                except Exception as error:
                    self._abort(request, error)
        for ending in frame.endings:
            if (request := requests.get(ending.order_id)) is not None:
                try:
                    self._on_ending(request, ending)
                except Exception as error:
                    self._abort(request, error)
        if self._admission.waiting and (
            frame.endings or worker.report.active_requests < had_requests or frame.HasField("hello")
        ):
            self._admission.let_in()

    def _on_start(self, request: RequestState, start: pb.OrderStart) -> None:
        assignment, trace = request.assignment, request.trace
        assert assignment is not None
        trace.queue_ms += start.queue_ms
        if not request.generated:
            # A prefix that the first worker fetched from a peer also counts as a cache hit.
            request.cached_tokens = start.cached_tokens + start.transferred_tokens
            request.prompt_logprobs = list(start.prompt_logprobs)
            request.model = (
                assignment.worker.hello.layout.model,
                assignment.worker.hello.layout.revision,
            )
            trace.prefill_ms = start.prefill_ms
        if assignment.prefill_only:
            trace.prefill_worker = assignment.worker.id
        else:
            trace.decode_worker = assignment.worker.id
            request.avoid.clear()
        if start.transferred_tokens:
            trace.transferred_tokens += start.transferred_tokens
            trace.transport = start.transport
            trace.transfer_ms += start.transfer_ms
        self._assignments.note_start(assignment, start)
        self._assignments.release_kv(request)
        self._admission.note_token(request)

    def _on_ending(self, request: RequestState, ending: pb.Ending) -> None:
        assignment = self._assignments.find(request, ending.order_id)
        was_awaiting = assignment is request.next_assignment
        is_conflict = ending.reason == pb.Ending.CONFLICT
        followers = self._assignments.followers(request, assignment) if is_conflict else []
        self._assignments.close(request, assignment)
        match ending.reason:
            case pb.Ending.REJECTED:
                self._fail(request, RequestError(ending.detail))
            case _ if was_awaiting:
                # Another decode worker is found at the hand-off.
                request.avoid.add(assignment.worker.id)
            case pb.Ending.STOP | pb.Ending.LENGTH:
                if reason := request.finish_reason():
                    self._finish(request, reason)
                elif _would_lose_grammar(request, assignment.worker):
                    self._finish(request, "length")
                else:
                    # It has outgrown this worker's context.
                    self._move(request)
            case pb.Ending.HANDED_OFF:
                self._hand_off(request, HeldKv(assignment, ending.ticket))
            case pb.Ending.CONFLICT:
                self._place_again([request, *followers])
            case pb.Ending.BUSY:
                self._try_elsewhere(request, assignment.worker)
            case _:
                self._recover(request, assignment, ending.detail)

    # ---- Next steps ----

    def _hand_off(self, request: RequestState, held: HeldKv) -> None:
        request.held = held
        if request.next_assignment is None:
            self._admission.resume(request)
        else:
            self._assignments.send_kv_ready(request)

    def _place_again(self, requests: list[RequestState]) -> None:
        for request in requests:
            self._cancel_assignments(request)
        for request in requests:
            with self._isolating(request):
                self._admission.place_again(request)

    def _try_elsewhere(self, request: RequestState, busy: WorkerView) -> None:
        self._cancel_assignments(request)
        request.avoid.add(busy.id)
        if request.generated or request.failures or self._admission.route_now(request):
            self._admission.resume(request)
        else:
            self._fail(request, overloaded())

    def _vacate(self, worker: WorkerView, *, at_any_cost: bool) -> None:
        """Migrate the worker's requests. Unless `at_any_cost`, only those that would gain move."""
        for request, assignment in self._assignments.on(worker):
            if assignment is request.next_assignment:
                if worker.is_unresponsive:
                    self._assignments.cancel(request, assignment)
            elif assignment is request.assignment:
                with self._isolating(request):
                    if not (at_any_cost or self._is_better_off_elsewhere(request, assignment)):
                        continue
                    if worker.is_unresponsive:
                        self._recover(request, assignment, "its worker was lost")
                    else:
                        self._move(request)

    def _is_better_off_elsewhere(self, request: RequestState, assignment: Assignment) -> bool:
        if _would_lose_grammar(request, assignment.worker):
            return False
        # Do not move a request that is about to get its KV or its first token.
        if not assignment.worker.is_unresponsive and (request.held or assignment.prefill_only):
            return False
        route = self._admission.route_now(request)
        return route is not None and (assignment.worker.is_unresponsive or not route.hold_s)

    def _recover(self, request: RequestState, failed: Assignment, cause: str) -> None:
        request.avoid.add(failed.worker.id)
        may_retry = self._admission.poison_guard.note_failure(request, failed)
        if request.finish_reason() or (
            may_retry and not _would_lose_grammar(request, failed.worker)
        ):
            self._move(request)
        else:
            self._fail(request, worker_failed(cause))

    def _move(self, request: RequestState) -> None:
        self._admission.shorten(request)
        if reason := request.finish_reason():
            self._finish(request, reason)
        else:
            self._cancel_assignments(request)
            request.trace.migrations += 1
            self._admission.resume(request)

    # ---- Ending a request ----

    def _cancel_assignments(self, request: RequestState) -> None:
        self._assignments.cancel(request, request.assignment)
        self._assignments.cancel(request, request.next_assignment)

    def _finish(self, request: RequestState, reason: FinishReason) -> None:
        self.cancel(request)
        self.placement.replies.add(len(request.generated))
        request.listener.on_finish(reason)

    def _fail(self, request: RequestState, error: RequestError) -> None:
        self.cancel(request)
        try:
            request.listener.on_error(error)
        except Exception as unexpected:
            log_internal_error(unexpected)

    def _abort(self, request: RequestState, error: Exception) -> None:
        log_internal_error(error)
        self._fail(request, internal_error())

    @contextmanager
    def _isolating(self, request: RequestState) -> Iterator[None]:
        """An exception ends this request, and not the frame or the tick that others share."""
        try:
            yield
        except Exception as error:
            self._abort(request, error)


def _would_lose_grammar(request: RequestState, worker: WorkerView) -> bool:
    return bool(
        request.template.HasField("grammar")
        and request.generated
        and pb.FEATURE_GRAMMAR_RESUME not in worker.hello.features
    )
