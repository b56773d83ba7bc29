"""Where a request that has ended is written down: the counts, the log and the traces."""

import logging
import time
from collections.abc import Callable

from protocol.logs import log_event
from router.http.context import Call
from router.observability.metrics.counts import Counts, outcome_of

# Given a call and its route, it returns the id of the trace that it wrote, if it wrote one.
Tracer = Callable[[Call, str], str | None]
# While no worker is ready, or the router stops, every request fails: a line each would be a flood.
_ROUTINE_CODES = ("not_ready", "shutting_down")


class Records:
    def __init__(self, counts: Counts, tracer: Tracer | None, *, access_log: bool) -> None:
        self._counts = counts
        self._tracer = tracer
        self._access_log = access_log

    def add(self, call: Call, route: str) -> None:
        counts, error, took_s = self._counts, call.error, time.monotonic() - call.arrived_s
        counts.count_request(route, call.tenant_name, error)
        if call.reply is not None:
            for generation in call.reply.generations:
                counts.count_path(generation.job.trace)
            if error is None:
                counts.duration.observe(took_s)
        trace_id = self._tracer(call, route) if self._tracer else None
        is_our_fault = (
            error is not None and error.status >= 500 and error.code not in _ROUTINE_CODES
        )
        if is_our_fault or self._access_log:
            fields = _describe(call, route) | {"ms": round(1e3 * took_s), "trace_id": trace_id}
            log_event(logging.WARNING if is_our_fault else logging.INFO, "request", fields)


def _describe(call: Call, route: str) -> dict[str, str | float | None]:
    fields: dict[str, str | float | None] = {
        "request_id": call.request_id,
        "route": route,
        "tenant": call.tenant_name,
        "outcome": outcome_of(call.error),
        "code": call.error.code if call.error else None,
    }
    if (used := call.usage) is not None:
        fields["prompt_tokens"] = used.prompt_tokens
        fields["cached_tokens"] = used.cached_tokens
        fields["completion_tokens"] = used.completion_tokens
    if call.reply is not None and (first := call.reply.generations[0]).first_token_s:
        fields["first_token_ms"] = round(1e3 * (first.first_token_s - call.arrived_s))
        fields["prefill_worker"] = first.job.trace.prefill_worker
        fields["decode_worker"] = first.job.trace.decode_worker
        fields["migrations"] = first.job.trace.migrations
    return fields
