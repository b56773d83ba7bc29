"""One request's state while the cluster works on it."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from protocol import worker_pb2 as pb
from protocol.errors import RequestError
from router.fleet.worker_view import WorkerView

FinishReason = Literal["stop", "length"]


class Listener(Protocol):
    """Gets tokens, then one call of `on_finish` or `on_error`, unless it cancels the request first.

    If `on_token` or `on_finish` raises an exception, the request ends with a call of `on_error`.
    """

    def on_token(self, token: int, logprobs: pb.TokenLogprobs | None) -> None: ...

    def on_finish(self, reason: FinishReason) -> None: ...

    def on_error(self, error: RequestError) -> None: ...


@dataclass(slots=True)
class Trace:
    """The path that a request took, as `X-Baton-Trace` shows it."""

    prefill_worker: str | None = None
    decode_worker: str | None = None
    transferred_tokens: int = 0
    transport: str | None = None
    queue_ms: float = 0
    prefill_ms: float = 0
    transfer_ms: float = 0
    migrations: int = 0
    accepted_draft_tokens: int = 0


@dataclass(slots=True, eq=False)
class Assignment:
    """One order of a request, on one worker."""

    worker: WorkerView
    order_id: int
    # Its place among the orders sent to that worker.
    number: int
    prefill_only: bool
    # The worker whose KV it is to fetch.
    source: WorkerView | None
    # Block keys added to the worker's prefix index in advance, until the order's first token.
    expected_keys: set[int]


@dataclass(frozen=True, slots=True)
class HeldKv:
    assignment: Assignment
    ticket: bytes


@dataclass(slots=True)
class Failures:
    count: int = 0
    # The failures in which the worker itself went down.
    workers_downed: int = 0
    # Whether it has been sent to a worker that turned out to be gone already.
    was_misdirected: bool = False
    # The time and the reply's length at the latest failure.
    at_s: float = 0
    generated_tokens: int = 0


@dataclass(slots=True, eq=False)
class RequestState:
    # The first order, without its id. A `max_tokens` of 0 means as many as the context allows.
    template: pb.WorkOrder
    listener: Listener
    # From the first order that gave a token, if the template asks for them.
    prompt_logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    generated: list[int] = field(default_factory=list)
    # Prompt tokens that no worker had to compute.
    cached_tokens: int = 0
    trace: Trace = field(default_factory=Trace)
    # False for a request's later choices, which would be refused for queueing behind its first.
    may_be_refused: bool = True
    # Whether any worker has been sent it.
    was_started: bool = False
    # Whether the client set no `max_tokens`.
    is_open_ended: bool = False
    # The name and revision of the model that drew its first token.
    model: tuple[str, str] | None = None
    # The order that tokens come from.
    assignment: Assignment | None = None
    # The decode worker's order, while a prefill worker's is `assignment`.
    next_assignment: Assignment | None = None
    # From the hand-off until the decode worker's first token.
    held: HeldKv | None = None
    # Workers that have just refused or failed this request.
    avoid: set[str] = field(default_factory=set)
    # How often a worker has sent it back because another router's order got there first.
    conflicts: int = 0
    # Failures since the request last made progress.
    failures: Failures | None = None

    def finish_reason(self) -> FinishReason | None:
        """Whether the tokens so far are the whole reply."""
        sampling = self.template.sampling
        if not self.generated:
            return None
        if self.generated[-1] in sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.generated) >= sampling.max_tokens else None
