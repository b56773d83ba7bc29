"""The metrics that are each router's own. Those of several routers add up."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric

from router.dispatch.dispatcher import Dispatcher
from router.observability.metrics.counts import Counts
from router.observability.metrics.families import counter, gauge, histogram
from router.tenants.tenant import Tenant


def request_metrics(counts: Counts) -> Iterator[Metric]:
    yield counter(
        "requests",
        "Requests that have ended.",
        ["route", "tenant", "outcome"],
        dict(counts.requests.items()),
    )
    yield counter(
        "refusals",
        "Valid requests that were turned away.",
        ["reason"],
        {(reason,): count for reason, count in counts.refusals.items()},
    )
    yield counter(
        "split_decisions",
        "Sequences by where their prompt was computed: on a prefill worker, or where they decode.",
        ["decision"],
        {("split",): counts.split_sequences, ("local",): counts.local_sequences},
    )
    yield counter(
        "migrations", "Moves of a sequence to another worker.", [], {(): counts.migrations}
    )
    for name, meaning, values in (
        ("request_duration", "From a request's arrival to the end of its reply.", counts.duration),
        (
            "first_token",
            "From a request's arrival to a sequence's first token.",
            counts.first_token,
        ),
        ("inter_token", "From one token of a sequence to the next.", counts.inter_token),
        ("queue", "The wait at router and worker before a prompt is computed.", counts.queue),
    ):
        yield histogram(name, meaning, [], {(): values})
    yield histogram(
        "transfer",
        "How long a sequence waited for KV from other workers.",
        ["transport"],
        {(transport,): each for transport, each in counts.transfer.items()},
    )


def waiting_metrics(dispatcher: Dispatcher) -> Iterator[Metric]:
    for name, meaning, value in (
        (
            "waiting_requests",
            "Sequences held until a worker has room.",
            dispatcher.waiting_requests,
        ),
        ("waiting_tokens", "The tokens of those sequences.", dispatcher.waiting_tokens),
    ):
        yield gauge(f"router_{name}", meaning, [], {(): value})


def tenant_metrics(tenants: Sequence[Tenant]) -> Iterator[Metric]:
    for name, meaning in (
        ("prompt_tokens", "Prompt tokens of requests that have ended."),
        ("cached_tokens", "Those prompt tokens that no worker had to compute."),
        ("completion_tokens", "Tokens generated."),
    ):
        tokens: dict[tuple[str, ...], float] = {(t.name,): getattr(t.usage, name) for t in tenants}
        yield counter(f"tenant_{name}", meaning, ["tenant"], tokens)
    yield gauge(
        "tenant_active_requests",
        "Requests under way.",
        ["tenant"],
        {(tenant.name,): tenant.active_requests for tenant in tenants},
    )
