"""Stops a request that brings workers down, without giving up on those that were only there."""

from collections.abc import Callable

from xxhash import xxh3_128_digest

from protocol.worker_pb2 import WorkOrder
from router.job import Job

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
        return job in self._jobs and not _has_progressed(job)

    def note_failure(self, job: Job, *, worker_down: bool) -> bool:
        """False if the job has failed too often to be tried again."""
        if _has_progressed(job):
            job.failures = job.workers_downed = 0
            self._jobs.discard(job)
        job.generated_at_failure = len(job.generated)
        job.failures += 1
        job.workers_downed += worker_down
        if job.workers_downed >= _SUSPECT_AFTER:
            self._jobs.add(job)
        if job.workers_downed >= MAX_FAILURES:
            if len(self._barred_until_s) >= _MOST_BARRED:
                del self._barred_until_s[next(iter(self._barred_until_s))]
            self._barred_until_s[_fingerprint(job.template)] = self._clock() + _BARRED_S
        return job.failures < MAX_FAILURES

    def discard(self, job: Job) -> None:
        self._jobs.discard(job)

    def occupied_workers(self) -> set[str]:
        """The ids of those that a suspect is on."""
        return {job.leg.worker.id for job in self._jobs if job.leg and job in self}

    def is_barred(self, order: WorkOrder) -> bool:
        if not self._barred_until_s:
            return False
        return self._clock() < self._barred_until_s.get(_fingerprint(order), -1)


def _has_progressed(job: Job) -> bool:
    return len(job.generated) >= job.generated_at_failure + _PROGRESS_TOKENS


def _fingerprint(order: WorkOrder) -> bytes:
    """Equal for a request and its retries. The router may have chosen a seed and a limit."""
    same = WorkOrder()
    same.CopyFrom(order)
    same.sampling.seed = same.sampling.max_tokens = 0
    return xxh3_128_digest(same.SerializeToString(deterministic=True))
