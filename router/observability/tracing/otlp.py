"""OpenTelemetry's OTLP/HTTP exporter, set up for `telemetry.otlp_endpoint` and Baton's log."""

import logging
import os
import ssl
from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from protocol.logs import log

_PATH = "/v1/traces"
# For one batch, with its retries. The SDK stops waiting for the last batches after 30 s.
_TIMEOUT_S = 5
_library_log = logging.getLogger(OTLPSpanExporter.__module__)


class OtlpExporter(OTLPSpanExporter):
    """Logs one warning for each outage of the collector, where the library logs every attempt."""

    def __init__(self, endpoint: str) -> None:
        self._url = endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        super().__init__(self._url, certificate_file=_ca_file(), timeout=_TIMEOUT_S)
        self._is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        failures: list[logging.LogRecord] = []
        # A filter that returns None keeps the record out of the log.
        _library_log.addFilter(collect := failures.append)  # type: ignore[arg-type]
        try:
            result = super().export(spans)
        finally:
            _library_log.removeFilter(collect)  # type: ignore[arg-type]
        was_failing, self._is_failing = self._is_failing, result is SpanExportResult.FAILURE
        if self._is_failing and not was_failing:
            cause = failures[0].getMessage() if failures else "the export failed"
            log.warning("spans are dropped until %s accepts them: %s", self._url, cause)
        return result


def _ca_file() -> str | None:
    """The system's CA bundle, unless one is configured. The library would trust only certifi's."""
    names = ("OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE", "OTEL_EXPORTER_OTLP_CERTIFICATE")
    return None if any(map(os.environ.get, names)) else ssl.get_default_verify_paths().cafile
