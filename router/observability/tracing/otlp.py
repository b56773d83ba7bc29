"""Posts spans to a collector, as OTLP over HTTP.

Ray brings OpenTelemetry's SDK and messages. Its exporter is a further package that admits one
release of each, and so would have to match whatever Ray's image holds.
"""

import os
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import SpanKind
from opentelemetry.util.re import parse_env_headers
from opentelemetry.util.types import Attributes

from protocol.logs import log

_PATH = "/v1/traces"
_TIMEOUT_S = 5


class OtlpExporter(SpanExporter):
    """Called from the SDK's thread. Spans that cannot be sent are dropped."""

    def __init__(self, endpoint: str) -> None:
        self._url = endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        self._headers = parse_env_headers(
            os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", ""), liberal=True
        )
        self._is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        request = urllib.request.Request(self._url, _encode(spans))
        for name, value in {**self._headers, "Content-Type": "application/x-protobuf"}.items():
            request.add_unredirected_header(name, value)
        try:
            urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()
        except (OSError, HTTPException) as error:
            if not self._is_failing:
                log.warning("spans are dropped until %s takes them: %s", self._url, error)
            self._is_failing = True
            return SpanExportResult.FAILURE
        self._is_failing = False
        return SpanExportResult.SUCCESS


def _encode(spans: Sequence[ReadableSpan]) -> bytes:
    message = ExportTraceServiceRequest()
    of_router = message.resource_spans.add()
    of_router.resource.attributes.extend(_pairs(spans[0].resource.attributes))
    of_router.scope_spans.add(scope=InstrumentationScope(name="baton"), spans=map(_span, spans))
    return message.SerializeToString()


def _span(span: ReadableSpan) -> Span:
    context = span.context
    return Span(
        trace_id=context.trace_id.to_bytes(16),
        span_id=context.span_id.to_bytes(8),
        parent_span_id=span.parent.span_id.to_bytes(8) if span.parent else b"",
        trace_state=context.trace_state.to_header(),
        name=span.name,
        kind=Span.SPAN_KIND_SERVER if span.kind is SpanKind.SERVER else Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=span.start_time or 0,
        end_time_unix_nano=span.end_time or 0,
        attributes=_pairs(span.attributes),
        status=None if span.status.is_ok else Status(code=Status.STATUS_CODE_ERROR),
    )


def _pairs(attributes: Attributes) -> list[KeyValue]:
    return [
        KeyValue(
            key=key,
            value=AnyValue(int_value=each)
            if isinstance(each, int)
            else AnyValue(string_value=str(each)),
        )
        for key, each in (attributes or {}).items()
    ]
