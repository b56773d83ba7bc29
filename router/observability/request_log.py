"""Where a request that has ended is written down: the counts, the log and the traces."""

import logging
import time
from collections.abc import Callable

from protocol.logs import log_event
from router.http.context import RequestContext
from router.observability.metrics.counts import Counts, outcome_of

# Given a request and its route, it returns the id of the trace that it wrote, if it wrote one.
Tracer = Callable[[RequestContext, str], str | None]
# While no worker is ready, or the router stops, every request fails: a line each would be a flood.
_ROUTINE_CODES = ("not_ready", "shutting_down")


class RequestLog:
    def __init__(self, counts: Counts, tracer: Tracer | None, *, access_log: bool) -> None:
        """`counts` is for the requests that reach no model."""
        self._counts = counts
        self._tracer = tracer
        self._access_log = access_log

    def add(self, context: RequestContext, route: str) -> None:
        counts = context.model.counts if context.model else self._counts
        error, took_s = context.error, time.monotonic() - context.arrived_s
        counts.count_request(route, context.tenant_name, error)
        if context.generation is not None:
            counts.count_usage(context.generation.usage(), context.traffic_name)
            for choice in context.generation.choices:
                counts.count_path(choice.state.trace)
            if error is None:
                counts.duration.observe(took_s)
        trace_id = self._tracer(context, route) if self._tracer else None
        is_our_fault = (
            error is not None and error.status >= 500 and error.code not in _ROUTINE_CODES
        )
        if is_our_fault or self._access_log:
            fields = _describe(context, route) | {"ms": round(1e3 * took_s), "trace_id": trace_id}
            log_event(logging.WARNING if is_our_fault else logging.INFO, "request", fields)


def _describe(context: RequestContext, route: str) -> dict[str, str | float | None]:
    fields: dict[str, str | float | None] = {
        "request_id": context.request_id,
        "route": route,
        "tenant": context.tenant_name,
        "model": context.model.name if context.model else None,
        "outcome": outcome_of(context.error),
        "code": context.error.code if context.error else None,
    }
    if context.generation is None:
        return fields
    used = context.generation.usage()
    fields["prompt_tokens"] = used.prompt_tokens
    fields["cached_tokens"] = used.cached_tokens
    fields["completion_tokens"] = used.completion_tokens
    if (first := context.generation.choices[0]).first_token_s:
        fields["first_token_ms"] = round(1e3 * (first.first_token_s - context.arrived_s))
        fields["prefill_worker"] = first.state.trace.prefill_worker
        fields["decode_worker"] = first.state.trace.decode_worker
        fields["migrations"] = first.state.trace.migrations
    return fields
