"""Requests that wait for a model that has scaled to zero to start a worker. It does no I/O."""

from collections.abc import Callable

from protocol.errors import RequestError
from router.dispatch.overload import MAX_WAITING_TOKENS
from router.dispatch.request_state import RequestState
from router.fleet.fleet import Fleet


class WakeQueue:
    """They have not been admitted, since only a worker can say what a request may ask for."""

    def __init__(self, fleet: Fleet, timeout_s: float, clock: Callable[[], float]) -> None:
        # Whether the autoscaler starts a worker when requests wait. The control plane sets it.
        self.may_wake = False
        self.tokens = 0
        self._fleet = fleet
        self._timeout_s = timeout_s
        self._clock = clock
        self._deadlines_s: dict[RequestState, float] = {}
        self._tried_workers: set[str] = set()

    def __len__(self) -> int:
        return len(self._deadlines_s)

    def hold(self, request: RequestState, error: RequestError, deadline_s: float | None) -> bool:
        """Keeps a request that admission has refused with `error`, if a new worker would help.

        `deadline_s` is that of a request which has already waited here.
        """
        if not self.may_wake or error.code != "not_ready" or self.tokens > MAX_WAITING_TOKENS:
            return False
        if not self._deadlines_s:
            self._tried_workers = self._ready_workers()
        if request.is_open_ended:
            # Admission guessed the reply's room from the configuration. The worker will know.
            request.template.sampling.max_tokens = 0
        # Refusing it for the queue that built up meanwhile would waste its wait.
        request.may_be_refused = False
        self._deadlines_s[request] = deadline_s or self._clock() + self._timeout_s
        self.tokens += request.template.prompt_tokens
        return True

    def discard(self, request: RequestState) -> None:
        if self._deadlines_s.pop(request, None) is not None:
            self.tokens -= request.template.prompt_tokens

    def retry(self, submit: Callable[[RequestState, float], None]) -> None:
        """Submits the requests again, oldest first, if a worker has become ready or none will."""
        if not self._deadlines_s:
            return
        ready = self._ready_workers()
        has_news, self._tried_workers = not ready <= self._tried_workers, ready
        if has_news or not self.may_wake:
            for request, deadline_s in list(self._deadlines_s.items()):
                # One choice's failure cancels the other choices of its request.
                if request in self._deadlines_s:
                    self.discard(request)
                    submit(request, deadline_s)

    def overdue(self) -> list[RequestState]:
        now_s = self._clock()
        return [request for request, at_s in self._deadlines_s.items() if at_s <= now_s]

    def timeout_error(self) -> RequestError:
        message = (
            "the model had scaled to zero, and no worker became ready within "
            f"{self._timeout_s:g} s (router.wake_timeout_s); try again"
        )
        return RequestError(message, status=503, code="not_ready", retry_after_s=10)

    def _ready_workers(self) -> set[str]:
        return {worker.id for group in self._fleet.groups.values() for worker in group.ready}
