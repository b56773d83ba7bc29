r"""Each request's next step: commands out, frames in. It does no I/O.

    placed -> prefill leg -> KV held -> decode leg -> ended
         \________ local prefill ______/

A leg that is refused or lost is followed by another, from the tokens so far.
"""

import random
from collections.abc import Callable

from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from protocol.errors import RequestError
from protocol.features import required_features
from protocol.tokens import order_tokens, pack_tokens
from router.job import FinishReason, HeldKv, Job, Leg
from router.placement import Choice, Need, Placement
from router.refusals import explain_unplaceable, overloaded
from router.worker_view import Booking, WorkerView

# A request that has seen this many workers fail may well be what kills them.
MAX_MIGRATIONS = 2
# TensorRT-LLM needs its transfer ids in this range, and uses ours.
_ORDER_IDS = (1 << 40, 1 << 63)


class Dispatcher:
    def __init__(self, placement: Placement, block_tokens: int, rng: random.Random) -> None:
        self.workers: dict[str, WorkerView] = {}
        self._placement = placement
        self._block_tokens = block_tokens
        self._rng = rng
        self._jobs: dict[int, Job] = {}

    # ---- From clients ----

    def submit(self, job: Job) -> None:
        order = job.template
        root = root_key(order.cache_salt, order.adapter)
        job.keys = block_keys(order_tokens(order), self._block_tokens, root)
        self._place(job)

    def cancel(self, job: Job) -> None:
        """Stop the job's work wherever it is. Harmless on a job that has ended."""
        if (leg := self._close_leg(job)) is not None:
            leg.worker.send(pb.Command(cancel=leg.order_id))
        self._unreserve(job)
        self._release_kv(job)

    # ---- From workers ----

    def add_worker(self, hello: pb.Hello, send: Callable[[pb.Command], None]) -> WorkerView:
        worker = self.workers[hello.worker_id] = WorkerView(hello, send)
        return worker

    def remove_worker(self, worker: WorkerView) -> None:
        worker.connected = False
        del self.workers[worker.id]
        for job in [job for job in self._jobs.values() if job.leg and job.leg.worker is worker]:
            self._close_leg(job)
            self._migrate(job, worker, "its worker was lost")

    def on_frame(self, worker: WorkerView, frame: pb.Frame) -> None:
        worker.update(frame)
        jobs = self._jobs
        for start in frame.starts:
            if (job := jobs.get(start.order_id)) is not None:
                self._on_start(job, start)
        logprobs = {each.token_index: each for each in frame.logprobs}
        for index, (order_id, token) in enumerate(
            zip(frame.order_ids, frame.token_ids, strict=True)
        ):
            if (job := jobs.get(order_id)) is not None:
                job.generated.append(token)
                job.listener.on_token(token, logprobs.get(index))
        for ending in frame.endings:
            if (job := jobs.get(ending.order_id)) is not None:
                self._on_ending(job, ending)

    def _on_start(self, job: Job, start: pb.OrderStart) -> None:
        assert job.leg is not None
        trace = job.trace
        trace.queue_ms += start.queue_ms
        if not job.generated:
            job.cached_tokens = start.cached_tokens
            job.prompt_logprobs = list(start.prompt_logprobs)
            trace.prefill_ms = start.prefill_ms
        if job.leg.hand_off:
            trace.prefill_worker = job.leg.worker.id
        else:
            trace.decode_worker = job.leg.worker.id
        if start.transferred_tokens:
            trace.transferred_tokens += start.transferred_tokens
            trace.transport = start.transport
            trace.transfer_ms += start.transfer_ms
            # The reader has ended the lease.
            job.held = None
        self._release_kv(job)

    def _on_ending(self, job: Job, ending: pb.Ending) -> None:
        leg = self._close_leg(job)
        assert leg is not None
        match ending.reason:
            case pb.Ending.STOP:
                self._finish(job, "stop")
            case pb.Ending.LENGTH:
                self._finish(job, "length")
            case pb.Ending.HANDED_OFF:
                job.held = HeldKv(leg, ending.ticket)
                self._hand_off(job)
            case pb.Ending.BUSY:
                job.avoid.add(leg.worker.id)
                self._place(job, overloaded())
            case pb.Ending.REJECTED:
                self._fail(job, RequestError(ending.detail))
            case _:
                self._migrate(job, leg.worker, ending.detail)

    # ---- Next steps ----

    def _place(self, job: Job, otherwise: RequestError | None = None) -> None:
        """Start a leg on the best worker that has not let this job down."""
        self._unreserve(job)
        need = self._need(job)
        workers = [worker for worker in self.workers.values() if worker.id not in job.avoid]
        if job.held is not None:
            if (reader := self._placement.reader(need, workers)) is not None:
                self._start_leg(job, reader.worker, _book(reader, computes=False))
                return
        elif (route := self._placement.route(need, workers)) is not None:
            decode = route.decode
            if not job.template.sampling.max_tokens:
                room = decode.worker.hello.max_context_tokens - job.template.prompt_tokens
                job.template.sampling.max_tokens = room
            if route.prefill is None:
                self._start_leg(job, decode.worker, _book(decode, computes=True))
            else:
                job.reserved = (decode.worker, _book(decode, computes=False))
                booking = _book(route.prefill, computes=True)
                self._start_leg(job, route.prefill.worker, booking, hand_off=True)
            return
        self._fail(job, otherwise or explain_unplaceable(job.template, need, workers))

    def _hand_off(self, job: Job) -> None:
        assert job.reserved is not None
        worker, booking = job.reserved
        if worker.connected:
            job.reserved = None
            self._start_leg(job, worker, booking)
        else:
            self._place(job)

    def _migrate(self, job: Job, failed: WorkerView, cause: str) -> None:
        job.avoid.add(failed.id)
        error = RequestError(f"the request failed: {cause}", status=503, code="worker_failed")
        loses_grammar = (
            job.template.HasField("grammar")
            and job.generated
            and pb.FEATURE_GRAMMAR_RESUME not in failed.hello.features
        )
        if reason := job.finish_reason():
            self._finish(job, reason)
        elif loses_grammar or job.trace.migrations == MAX_MIGRATIONS:
            self._fail(job, error)
        else:
            job.trace.migrations += 1
            self._place(job, error)

    def _start_leg(
        self, job: Job, worker: WorkerView, booking: Booking, *, hand_off: bool = False
    ) -> None:
        command = pb.Command(start=job.template)
        order = command.start
        order.order_id = self._rng.randrange(*_ORDER_IDS)
        order.packed_tokens += pack_tokens(job.generated)
        order.hand_off = hand_off
        if job.held is not None:
            order.ticket = job.held.ticket
        job.leg = Leg(worker, order.order_id, hand_off)
        self._jobs[order.order_id] = job
        worker.start(command, booking)

    def _need(self, job: Job) -> Need:
        order = job.template
        return Need(
            tokens=order.prompt_tokens + len(job.generated),
            context_tokens=order.prompt_tokens + max(1, order.sampling.max_tokens),
            keys=job.keys,
            features=required_features(order),
            adapter=order.adapter,
        )

    # ---- Letting go ----

    def _finish(self, job: Job, reason: FinishReason) -> None:
        self.cancel(job)
        job.listener.on_finish(reason)

    def _fail(self, job: Job, error: RequestError) -> None:
        self.cancel(job)
        job.listener.on_error(error)

    def _close_leg(self, job: Job) -> Leg | None:
        leg, job.leg = job.leg, None
        if leg is not None:
            del self._jobs[leg.order_id]
        return leg

    def _unreserve(self, job: Job) -> None:
        if job.reserved is not None:
            (worker, booking), job.reserved = job.reserved, None
            worker.unbook(booking)

    def _release_kv(self, job: Job) -> None:
        held, job.held = job.held, None
        if held is not None and held.leg.worker.connected:
            held.leg.worker.send(pb.Command(release=held.leg.order_id))


def _book(choice: Choice, *, computes: bool) -> Booking:
    return choice.worker.book(choice.uncached_tokens if computes else 0, choice.new_blocks)
