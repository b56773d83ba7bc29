r"""Each request's next step: commands out, frames in. It does no I/O.

    admitted -> (waiting) -> prefill leg -> KV held -> decode leg -> ended
                        \________ local prefill ______/

A leg that is refused or lost is followed by another, from the tokens so far.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from protocol import worker_pb2 as pb
from protocol.errors import RequestError
from protocol.logs import log_internal_error
from router.dispatch.admission import Starter
from router.dispatch.assignments import Legs
from router.dispatch.refusals import internal_error, overloaded, worker_failed
from router.dispatch.request_state import FinishReason, HeldKv, Job, Leg
from router.fleet.absent_pools import AbsentPools
from router.fleet.fleet import Fleet
from router.fleet.tokenizers import Tokenizers
from router.fleet.worker_view import WorkerView
from router.placement.baselines import POLICIES
from router.placement.placement import Placement
from router.placement.request import Need
from router.placement.route import Route
from router.settings import RouterSpec

# How often `tick` is to be called.
TICK_S = 0.25
# A stream with nowhere else to go stays this long on a worker that may yet recover.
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
        self._legs = Legs(fleet.links, spec.slo, rng)
        self._starter = Starter(spec, fleet, self.placement, self._legs, clock, self._isolating)

    @property
    def waiting_requests(self) -> int:
        return len(self._starter.waiting)

    @property
    def waiting_tokens(self) -> int:
        return self._starter.waiting.tokens

    def watch_arrivals(self, on_arrival: Callable[[Need, Route | None], None]) -> None:
        self._starter.on_arrival = on_arrival

    @property
    def open_orders(self) -> int:
        return len(self._legs.job_of)

    # ---- From clients ----

    def submit(self, job: Job) -> None:
        try:
            self._starter.admit(job)
        except RequestError as error:
            self._fail(job, error)
        except Exception as error:
            self._abort(job, error)

    def cancel(self, job: Job) -> None:
        """Stop the job's work wherever it is. Harmless on a job that has ended."""
        self._stop_legs(job)
        self._legs.release_kv(job)
        self._starter.forget(job)

    # ---- From the clock ----

    def tick(self) -> None:
        self.fleet.tick(TICK_S)
        for worker, since_s in list(self.fleet.to_vacate.items()):
            is_given_up = worker.is_unresponsive and self._clock() - since_s > _RECOVERY_S
            self._vacate(worker, at_any_cost=is_given_up)
        self._starter.let_in()
        for job in self._starter.take_overdue():
            was_broken = job.generated or job.failures
            self._fail(
                job, worker_failed("no worker carried it on") if was_broken else overloaded()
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
        jobs = self._legs.job_of
        for order_id in frame.accepted_drafts:
            if (job := jobs.get(order_id)) is not None:
                job.trace.accepted_draft_tokens += 1
        for start in frame.starts:
            if (job := jobs.get(start.order_id)) is not None:
                with self._isolating(job):
                    self._on_start(job, start)
        # Lists, which are quicker to go through than protobuf's own containers.
        tokens = frame.token_ids[:]
        logprobs: list[pb.TokenLogprobs | None] = [None] * len(tokens)
        for each in frame.logprobs:
            logprobs[each.token_index] = each
        for order_id, token, scores in zip(frame.order_ids[:], tokens, logprobs, strict=True):
            if (job := jobs.get(order_id)) is not None:
                job.generated.append(token)
                # Not `_isolating`, which would add several calls to each token.
                try:
                    job.listener.on_token(token, scores)
                except Exception as error:
                    self._abort(job, error)
        for ending in frame.endings:
            if (job := jobs.get(ending.order_id)) is not None:
                with self._isolating(job):
                    self._on_ending(job, ending)
        if self._starter.waiting and (
            frame.endings or worker.report.active_requests < had_requests or frame.HasField("hello")
        ):
            self._starter.let_in()

    def _on_start(self, job: Job, start: pb.OrderStart) -> None:
        leg, trace = job.leg, job.trace
        assert leg is not None
        trace.queue_ms += start.queue_ms
        if not job.generated:
            # What its first worker fetched, no worker computed for it.
            job.cached_tokens = start.cached_tokens + start.transferred_tokens
            job.prompt_logprobs = list(start.prompt_logprobs)
            job.model = leg.worker.hello.layout.model, leg.worker.hello.layout.revision
            trace.prefill_ms = start.prefill_ms
        if leg.hand_off:
            trace.prefill_worker = leg.worker.id
        else:
            trace.decode_worker = leg.worker.id
            job.avoid.clear()
        if start.transferred_tokens:
            trace.transferred_tokens += start.transferred_tokens
            trace.transport = start.transport
            trace.transfer_ms += start.transfer_ms
        self._legs.note_start(leg, start)
        self._legs.release_kv(job)
        self._starter.note_token(job)

    def _on_ending(self, job: Job, ending: pb.Ending) -> None:
        leg = self._legs.find(job, ending.order_id)
        was_awaiting = leg is job.next_leg
        self._legs.close(job, leg)
        match ending.reason:
            case pb.Ending.REJECTED:
                self._fail(job, RequestError(ending.detail))
            case _ if was_awaiting:
                # Another decode worker is found at the hand-off.
                job.avoid.add(leg.worker.id)
            case pb.Ending.STOP | pb.Ending.LENGTH:
                if reason := job.finish_reason():
                    self._finish(job, reason)
                elif _would_lose_grammar(job, leg.worker):
                    self._finish(job, "length")
                else:
                    # It has outgrown this worker's context.
                    self._move(job)
            case pb.Ending.HANDED_OFF:
                self._hand_off(job, HeldKv(leg, ending.ticket))
            case pb.Ending.BUSY:
                self._try_elsewhere(job, leg.worker)
            case _:
                self._recover(job, leg, ending.detail)

    # ---- Next steps ----

    def _hand_off(self, job: Job, held: HeldKv) -> None:
        job.held = held
        if job.next_leg is None:
            self._starter.resume(job)
        else:
            self._legs.hand_over(job)

    def _try_elsewhere(self, job: Job, busy: WorkerView) -> None:
        self._stop_legs(job)
        job.avoid.add(busy.id)
        if job.generated or job.failures or self._starter.route_now(job):
            self._starter.resume(job)
        else:
            self._fail(job, overloaded())

    def _vacate(self, worker: WorkerView, *, at_any_cost: bool) -> None:
        """Move its jobs. Unless `at_any_cost`, those that would be no better off stay."""
        for job, leg in self._legs.on(worker):
            if leg is job.next_leg:
                if worker.is_unresponsive:
                    self._legs.cancel(job, leg)
            elif leg is job.leg:
                with self._isolating(job):
                    if not (at_any_cost or self._is_better_off_elsewhere(job, leg)):
                        continue
                    if worker.is_unresponsive:
                        self._recover(job, leg, "its worker was lost")
                    else:
                        self._move(job)

    def _is_better_off_elsewhere(self, job: Job, leg: Leg) -> bool:
        if _would_lose_grammar(job, leg.worker):
            return False
        # One that is about to get its KV, or its first token, is left to get it.
        if not leg.worker.is_unresponsive and (job.held or leg.hand_off):
            return False
        route = self._starter.route_now(job)
        return route is not None and (leg.worker.is_unresponsive or not route.hold_s)

    def _recover(self, job: Job, failed: Leg, cause: str) -> None:
        job.avoid.add(failed.worker.id)
        may_retry = self._starter.suspects.note_failure(job, failed)
        if job.finish_reason() or (may_retry and not _would_lose_grammar(job, failed.worker)):
            self._move(job)
        else:
            self._fail(job, worker_failed(cause))

    def _move(self, job: Job) -> None:
        self._starter.shorten(job)
        if reason := job.finish_reason():
            self._finish(job, reason)
        else:
            self._stop_legs(job)
            job.trace.migrations += 1
            self._starter.resume(job)

    # ---- Letting go ----

    def _stop_legs(self, job: Job) -> None:
        self._legs.cancel(job, job.leg)
        self._legs.cancel(job, job.next_leg)

    def _finish(self, job: Job, reason: FinishReason) -> None:
        self.cancel(job)
        self.placement.replies.add(len(job.generated))
        job.listener.on_finish(reason)

    def _fail(self, job: Job, error: RequestError) -> None:
        self.cancel(job)
        try:
            job.listener.on_error(error)
        except Exception as unexpected:
            log_internal_error(unexpected)

    def _abort(self, job: Job, error: Exception) -> None:
        log_internal_error(error)
        self._fail(job, internal_error())

    @contextmanager
    def _isolating(self, job: Job) -> Iterator[None]:
        """An exception ends this job, and not the frame or the tick that others share with it."""
        try:
            yield
        except Exception as error:
            self._abort(job, error)


def _would_lose_grammar(job: Job, worker: WorkerView) -> bool:
    return bool(
        job.template.HasField("grammar")
        and job.generated
        and pb.FEATURE_GRAMMAR_RESUME not in worker.hello.features
    )
