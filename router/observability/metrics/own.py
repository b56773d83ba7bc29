"""The metrics of one router's own requests. Sum them over routers for the cluster's totals."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric

from router.dispatch.dispatcher import Dispatcher
from router.observability.metrics.counts import Counts
from router.observability.metrics.families import counter, gauge, histogram
from router.tenants.tenant import Tenant


def outcome_metrics(counts: Counts) -> Iterator[Metric]:
    yield counter(
        "requests",
        "Finished requests, by route, tenant and outcome.",
        ["route", "tenant", "outcome"],
        dict(counts.requests.items()),
    )
    yield counter(
        "refusals",
        "Valid requests that the router refused, by reason.",
        ["reason"],
        {(reason,): count for reason, count in counts.refusals.items()},
    )


def sequence_metrics(counts: Counts) -> Iterator[Metric]:
    yield counter(
        "split_decisions",
        "Sequences by where their prefill ran: on a prefill worker (split), or on the worker that "
        "decodes them (local).",
        ["decision"],
        {("split",): counts.split_sequences, ("local",): counts.local_sequences},
    )
    yield counter(
        "migrations",
        "Times that a sequence in progress was moved to another worker.",
        [],
        {(): counts.migrations},
    )
    for name, meaning, values in (
        (
            "request_duration",
            "End-to-end latency: seconds from a request's arrival to the end of its reply.",
            counts.duration,
        ),
        (
            "first_token",
            "Time to first token (TTFT): seconds from a request's arrival to a sequence's first "
            "token.",
            counts.first_token,
        ),
        (
            "inter_token",
            "Inter-token latency (ITL): seconds from one token of a sequence to the next.",
            counts.inter_token,
        ),
        (
            "queue",
            "Seconds that a sequence was queued, at the router and the worker, before its prefill.",
            counts.queue,
        ),
    ):
        yield histogram(name, meaning, [], {(): values})
    yield histogram(
        "transfer",
        "Seconds that a sequence waited for KV cache transfers from other workers.",
        ["transport"],
        {(transport,): each for transport, each in counts.transfer.items()},
    )


def waiting_metrics(dispatcher: Dispatcher) -> Iterator[Metric]:
    for name, meaning, value in (
        (
            "waiting_requests",
            "Sequences queued at the router until a worker has room.",
            dispatcher.waiting_requests,
        ),
        (
            "waiting_tokens",
            "Prompt tokens of the sequences queued at the router.",
            dispatcher.waiting_tokens,
        ),
    ):
        yield gauge(f"router_{name}", meaning, [], {(): value})


def tenant_metrics(tenants: Sequence[Tenant]) -> Iterator[Metric]:
    for name, meaning in (
        ("prompt_tokens", "Prompt tokens of the tenant's finished requests."),
        ("cached_tokens", "The tenant's prompt tokens that were served from the prefix cache."),
        ("completion_tokens", "Output tokens generated for the tenant."),
    ):
        tokens: dict[tuple[str, ...], float] = {(t.name,): getattr(t.usage, name) for t in tenants}
        yield counter(f"tenant_{name}", meaning, ["tenant"], tokens)
    yield gauge(
        "tenant_active_requests",
        "The tenant's requests in flight.",
        ["tenant"],
        {(tenant.name,): tenant.active_requests for tenant in tenants},
    )
