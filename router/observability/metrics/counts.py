"""What a router counts of one model's requests: plain numbers, written only on its event loop."""

import time
from collections import Counter, defaultdict, deque

from protocol.errors import RequestError
from router.dispatch.request_state import Trace
from router.observability.metrics.histogram import Histogram
from router.tenants.usage import Usage

_OUTCOMES = {401: "denied", 403: "denied", 408: "slow_client", 429: "overloaded", 499: "cancelled"}
# By the error's code.
_REFUSALS = {
    "overloaded": "overloaded",
    "rate_limit_exceeded": "rate_limited",
    "not_ready": "not_ready",
    "request_barred": "barred",
}
LATEST_PATHS = 6


class Counts:
    """No key comes from a client. A sequence is one choice of a request."""

    def __init__(self) -> None:
        # By route, tenant and outcome.
        self.requests: Counter[tuple[str, str, str]] = Counter()
        self.refusals = dict.fromkeys(_REFUSALS.values(), 0)
        # Server errors other than refusals, so that the status counts a request only once.
        self.failures = 0
        self.split_sequences = 0
        self.local_sequences = 0
        self.migrations = 0
        # Of the requests that have ended.
        self.usage = Usage()
        # The requests that came by a name under `traffic`, by that name.
        self.traffic_requests: Counter[str] = Counter()
        self.duration = Histogram()
        self.first_token = Histogram()
        self.inter_token = Histogram()
        self.queue = Histogram()
        # By transport.
        self.transfer: defaultdict[str, Histogram] = defaultdict(Histogram)
        # Of sequences that have ended, each with the Unix time at which it did.
        self.latest_paths: deque[tuple[float, Trace]] = deque(maxlen=LATEST_PATHS)
        # Kept apart, so that a run of local requests does not push the hand-offs out.
        self.latest_hand_offs: deque[tuple[float, Trace]] = deque(maxlen=LATEST_PATHS)

    def count_request(self, route: str, tenant: str, error: RequestError | None) -> None:
        outcome = outcome_of(error)
        self.requests[route, tenant, outcome] += 1
        if error is not None and (reason := _REFUSALS.get(error.code or "")):
            self.refusals[reason] += 1
        elif outcome == "failed":
            self.failures += 1

    def count_usage(self, used: Usage, traffic_name: str) -> None:
        self.usage.prompt_tokens += used.prompt_tokens
        self.usage.cached_tokens += used.cached_tokens
        self.usage.completion_tokens += used.completion_tokens
        if traffic_name:
            self.traffic_requests[traffic_name] += 1

    def count_first_token(self, trace: Trace, first_token_s: float, queue_s: float) -> None:
        self.first_token.observe(first_token_s)
        self.queue.observe(queue_s)
        if trace.prefill_worker is None:
            self.local_sequences += 1
        else:
            self.split_sequences += 1

    def count_path(self, trace: Trace) -> None:
        self.migrations += trace.migrations
        if trace.transport:
            self.transfer[trace.transport].observe(trace.transfer_ms / 1e3)
        if trace.prefill_worker or trace.decode_worker:
            ended = time.time(), trace
            self.latest_paths.append(ended)
            if was_handed_off(trace):
                self.latest_hand_offs.append(ended)


def was_handed_off(trace: Trace) -> bool:
    """Whether one worker computed the prompt and another went on from there."""
    return bool(trace.prefill_worker) and trace.decode_worker not in (None, trace.prefill_worker)


def outcome_of(error: RequestError | None) -> str:
    if error is None:
        return "ok"
    if error.code == "rate_limit_exceeded":
        return "rate_limited"
    return _OUTCOMES.get(error.status, "failed" if error.status >= 500 else "invalid")
