"""Stops a request that brings workers down, without giving up on those that were only there."""

from collections.abc import Callable, Iterable

from xxhash import xxh3_128_digest

from protocol.worker_pb2 import WorkOrder
from router.dispatch.request_state import Failures, Job, Leg
from router.fleet.worker_view import WorkerView

MAX_FAILURES = 3
# One lost worker is chance. After two, a job is kept from other suspects, so that a third tells.
_SUSPECT_AFTER = 2
# More than the one token that a prefill gives before a fault in decoding strikes again.
_PROGRESS_TOKENS = 8
# Clients retry, and would bring down three more workers each time.
_BARRED_S = 600
_MOST_BARRED = 1000


class Suspects:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._jobs: set[Job] = set()
        self._barred_until_s: dict[bytes, float] = {}

    def __contains__(self, job: Job) -> bool:
        return job in self._jobs and recent_failures(job) is not None

    def note_failure(self, job: Job, leg: Leg) -> bool:
        """False if the job has failed too often to be tried again."""
        if (failures := recent_failures(job)) is None:
            failures = job.failures = Failures()
            self._jobs.discard(job)
        failures.at_s, failures.generated_tokens = self._clock(), len(job.generated)
        # Workers go down together, and one that never had the order cannot have died of it.
        if (
            leg.worker.orders_received < leg.number
            and failures.count
            and not failures.was_misdirected
        ):
            failures.was_misdirected = True
            return True
        failures.count += 1
        failures.workers_downed += leg.worker.is_unresponsive
        if failures.workers_downed >= _SUSPECT_AFTER:
            self._jobs.add(job)
        if failures.workers_downed >= MAX_FAILURES:
            if len(self._barred_until_s) >= _MOST_BARRED:
                del self._barred_until_s[next(iter(self._barred_until_s))]
            self._barred_until_s[_fingerprint(job.template)] = self._clock() + _BARRED_S
        return failures.count < MAX_FAILURES

    def discard(self, job: Job) -> None:
        self._jobs.discard(job)

    def workers_to_avoid(self, job: Job, workers: Iterable[WorkerView]) -> set[str]:
        """The ids of those where another failure would not show whose fault it was."""
        failures = recent_failures(job)
        if failures is None or not (failures.was_misdirected or job in self):
            return set()
        avoid = {worker.id for worker in workers if worker.heard_at_s <= failures.at_s}
        if job in self:
            avoid |= {each.leg.worker.id for each in self._jobs if each.leg and each in self}
        return avoid

    def is_barred(self, order: WorkOrder) -> bool:
        if not self._barred_until_s:
            return False
        return self._clock() < self._barred_until_s.get(_fingerprint(order), -1)


def recent_failures(job: Job) -> Failures | None:
    failures = job.failures
    if failures is None or len(job.generated) >= failures.generated_tokens + _PROGRESS_TOKENS:
        return None
    return failures


def _fingerprint(order: WorkOrder) -> bytes:
    """Equal for a request and its retries. The router may have chosen a seed and a limit."""
    same = WorkOrder()
    same.CopyFrom(order)
    same.sampling.seed = same.sampling.max_tokens = 0
    return xxh3_128_digest(same.SerializeToString(deterministic=True))
