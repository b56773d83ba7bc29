"""The exporter when its collector fails."""

import logging
import socket

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult

from protocol.logs import log
from router.observability.tracing import otlp


@pytest.mark.timeout(20)
def test_a_collector_that_never_answers_times_out_and_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(otlp, "_TIMEOUT_S", 0.1)
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.WARNING)
    (span := TracerProvider().get_tracer("test").start_span("request")).end()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        exporter = otlp.OtlpExporter(f"{url}/")
        assert [exporter.export([span]) for _ in range(2)] == [SpanExportResult.FAILURE] * 2
        exporter.shutdown()
    (message,) = caplog.messages
    assert message.startswith(f"spans are dropped until {url}/v1/traces accepts them: ")
