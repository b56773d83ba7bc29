"""Blocks a request that crashes workers, while still retrying the others that ran beside it."""

from collections.abc import Callable, Iterable

from xxhash import xxh3_128_digest

from protocol.worker_pb2 import WorkOrder
from router.dispatch.request_state import Assignment, Failures, RequestState
from router.fleet.worker_view import WorkerView

MAX_FAILURES = 3
# One lost worker may be chance. After two, the request runs apart from others with such a record,
# so that a third loss identifies it.
_ISOLATE_AFTER = 2
# Generating this many tokens clears a request's failures. One would not do, since each new prefill
# gives a token before a fault in decoding strikes again.
_PROGRESS_TOKENS = 8
# Clients retry, and would bring down three more workers each time.
_BARRED_S = 600
_MOST_BARRED = 1000


class PoisonRequestGuard:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._requests: set[RequestState] = set()
        self._barred_until_s: dict[bytes, float] = {}

    def __contains__(self, request: RequestState) -> bool:
        return request in self._requests and recent_failures(request) is not None

    def note_failure(self, request: RequestState, assignment: Assignment) -> bool:
        """False if the request has failed too often to be tried again."""
        if (failures := recent_failures(request)) is None:
            failures = request.failures = Failures()
            self._requests.discard(request)
        failures.at_s, failures.generated_tokens = self._clock(), len(request.generated)
        # Workers go down together, and one that never had the order cannot have died of it.
        if (
            assignment.worker.orders_received < assignment.number
            and failures.count
            and not failures.was_misdirected
        ):
            failures.was_misdirected = True
            return True
        failures.count += 1
        failures.workers_downed += assignment.worker.is_unresponsive
        if failures.workers_downed >= _ISOLATE_AFTER:
            self._requests.add(request)
        if failures.workers_downed >= MAX_FAILURES:
            if len(self._barred_until_s) >= _MOST_BARRED:
                del self._barred_until_s[next(iter(self._barred_until_s))]
            self._barred_until_s[_fingerprint(request.template)] = self._clock() + _BARRED_S
        return failures.count < MAX_FAILURES

    def discard(self, request: RequestState) -> None:
        self._requests.discard(request)

    def workers_to_avoid(self, request: RequestState, workers: Iterable[WorkerView]) -> set[str]:
        """The ids of workers on which another failure would not show which request caused it."""
        failures = recent_failures(request)
        if failures is None or not (failures.was_misdirected or request in self):
            return set()
        avoid = {worker.id for worker in workers if worker.heard_at_s <= failures.at_s}
        if request in self:
            avoid |= {
                each.assignment.worker.id
                for each in self._requests
                if each.assignment and each in self
            }
        return avoid

    def is_barred(self, order: WorkOrder) -> bool:
        if not self._barred_until_s:
            return False
        return self._clock() < self._barred_until_s.get(_fingerprint(order), -1)


def recent_failures(request: RequestState) -> Failures | None:
    failures = request.failures
    if failures is None or len(request.generated) >= failures.generated_tokens + _PROGRESS_TOKENS:
        return None
    return failures


def _fingerprint(order: WorkOrder) -> bytes:
    """Equal for a request and its retries. The router may have chosen a seed and a limit."""
    same = WorkOrder()
    same.CopyFrom(order)
    same.sampling.seed = same.sampling.max_tokens = 0
    return xxh3_128_digest(same.SerializeToString(deterministic=True))
