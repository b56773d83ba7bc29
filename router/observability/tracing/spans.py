"""A request's spans, written when it has ended from the timings that workers report anyway.

So workers do nothing for tracing, and no two machines' clocks need agree.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.generation.choice import Choice
from router.generation.generation import Generation
from router.http.context import RequestContext
from router.observability.metrics.counts import outcome_of
from router.observability.tracing.otlp import OtlpExporter

# A request may have hundreds of choices.
_MAX_TRACED_CHOICES = 8

Facts = dict[str, str | int | None]


class _Stage(NamedTuple):
    name: str
    began_s: float
    ended_s: float
    facts: Facts


class Tracing:
    def __init__(self, endpoint: str, sample_rate: float) -> None:
        self._provider = TracerProvider(
            ParentBased(TraceIdRatioBased(sample_rate)),
            Resource.create({"service.name": "baton"}),
            shutdown_on_exit=False,
        )
        self._provider.add_span_processor(BatchSpanProcessor(OtlpExporter(endpoint)))
        self._tracer = self._provider.get_tracer("baton")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, context: RequestContext, route: str) -> str | None:
        """Returns the trace's id, if the request is sampled."""
        now_s, now_ns = time.monotonic(), time.time_ns()

        def unix_ns(at_s: float) -> int:
            return now_ns - int((now_s - at_s) * 1e9)

        span = self._tracer.start_span(
            f"{context.method} {route}",
            self._propagator.extract(context.headers),
            SpanKind.SERVER,
            start_time=unix_ns(context.arrived_s),
        )
        if not span.is_recording():
            return None
        span.set_attributes(_known(self._facts(context, route)))
        if context.error is not None and context.error.status >= 500:
            span.set_status(StatusCode.ERROR)
        inside = set_span_in_context(span)
        for stage in _stages(context.generation, now_s) if context.generation else ():
            self._tracer.start_span(
                stage.name,
                inside,
                attributes=_known(stage.facts),
                start_time=unix_ns(stage.began_s),
            ).end(unix_ns(stage.ended_s))
        span.end(now_ns)
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def _facts(self, context: RequestContext, route: str) -> Facts:
        facts: Facts = {
            "http.request.method": context.method,
            "http.route": route,
            "gen_ai.request.model": context.model.name if context.model else None,
            "baton.request_id": context.request_id,
            "baton.tenant": context.tenant_name,
            "baton.outcome": outcome_of(context.error),
        }
        if context.generation is not None:
            usage = context.generation.usage()
            facts["gen_ai.usage.input_tokens"] = usage.prompt_tokens
            facts["gen_ai.usage.output_tokens"] = usage.completion_tokens
            facts["baton.cached_tokens"] = usage.cached_tokens
        return facts


def _stages(generation: Generation, now_s: float) -> Iterator[_Stage]:
    yield _Stage("prepare", generation.arrived_s, generation.started_s, {})
    for choice in generation.choices[:_MAX_TRACED_CHOICES]:
        for stage in _stages_of_choice(choice, generation.started_s, now_s):
            stage.facts["baton.choice"] = choice.index
            yield stage


def _stages_of_choice(choice: Choice, started_s: float, now_s: float) -> Iterator[_Stage]:
    trace, first_s, last_s = (
        choice.state.trace,
        choice.first_token_s,
        choice.last_token_s,
    )
    if not first_s:
        yield _Stage("queue", started_s, now_s, {})
        return
    queued_s = started_s + choice.queue_s
    computing_s = max(queued_s, first_s - trace.prefill_ms / 1e3)
    yield _Stage("queue", started_s, queued_s, {})
    # After a local prefill and a move, the first worker is no longer known.
    worker = trace.prefill_worker or (None if trace.migrations else trace.decode_worker)
    yield _Stage("prefill", computing_s, first_s, {"baton.worker": worker})
    decoding_s = first_s
    if trace.transport:
        moved: Facts = {
            "baton.transport": trace.transport,
            "baton.tokens": trace.transferred_tokens,
        }
        if trace.prefill_worker and trace.decode_worker:
            decoding_s = min(last_s, first_s + trace.transfer_ms / 1e3)
            yield _Stage("transfer", first_s, decoding_s, moved)
        else:
            # No hand-off, but a prefix that was fetched from a peer.
            yield _Stage("transfer", queued_s, computing_s, moved)
    if trace.decode_worker:
        facts: Facts = {"baton.worker": trace.decode_worker, "baton.migrations": trace.migrations}
        yield _Stage("decode", decoding_s, last_s, facts)


def _known(facts: Facts) -> dict[str, str | int]:
    return {key: value for key, value in facts.items() if value is not None and value != ""}
