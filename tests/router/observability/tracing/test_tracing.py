"""Spans as a collector gets them, and the log lines that lead to them."""

import asyncio
import json
import logging
import subprocess
import sys
from itertools import pairwise

import pytest

from cluster.config.file import parse_config
from protocol.errors import SetupError
from protocol.logs import JsonFormatter, log
from tests.support.collector import facts_of, run_collector
from tests.support.observed import ObservedStack
from tests.support.waiting import eventually

TRACE_ID, PARENT_ID = "0123456789abcdef" * 2, "fedcba9876543210"


@pytest.fixture
def collector():
    with run_collector() as collector:
        yield collector


@pytest.fixture
def json_lines(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    return lambda: [
        JsonFormatter().format(each) for each in caplog.records if each.name == log.name
    ]


def traceparent(sampled):
    return {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-0{sampled:d}"}


async def test_a_hand_off_is_five_spans_in_a_row_within_the_callers_trace(
    word_model, collector, json_lines, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b")
    telemetry = {"otlp_endpoint": collector.url, "trace_sample_rate": 0}
    api, request_id = {"access_log": True}, 'r1", "level": "\u2028'
    async with ObservedStack(word_model, step_ms=3, telemetry=telemetry, api=api) as stack:
        headers = traceparent(True) | {"X-Request-Id": request_id}
        await stack.post("/v1/completions", {"prompt": "river " * 40, "max_tokens": 5}, headers)
        prefill, decode = (each.worker_id for each in stack.workers)
    *stages, request = collector.spans
    assert [each.name for each in stages] == ["prepare", "queue", "prefill", "transfer", "decode"]
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/completions", PARENT_ID)
    assert {each.trace_id.hex() for each in collector.spans} == {TRACE_ID}
    assert {each.parent_span_id for each in stages} == {request.span_id}
    times_ns = [at for s in stages for at in (s.start_time_unix_nano, s.end_time_unix_nano)]
    in_order = pairwise([request.start_time_unix_nano, *times_ns, request.end_time_unix_nano])
    assert all(earlier <= later for earlier, later in in_order)
    assert [facts_of(each).get("baton.worker") for each in stages[2:]] == [prefill, None, decode]
    assert facts_of(stages[3])["baton.transport"] == "nixl"
    assert facts_of(request)["gen_ai.usage.output_tokens"] == 5
    assert collector.headers["x-team"] == "a b"

    (line,) = (each for each in json_lines() if TRACE_ID in each)
    entry = json.loads(line)
    assert (line.isascii(), entry["level"], entry["message"]) == (True, "info", "request")
    assert entry["request_id"] == facts_of(request)["baton.request_id"]
    assert entry["request_id"].startswith(request_id[:-1])
    assert (entry["prefill_worker"], entry["completion_tokens"]) == (prefill, 5)
    assert "river" not in f"{collector.spans} {json_lines()}"


@pytest.mark.parametrize(
    ("rate", "headers", "traces"),
    [(1, {}, 1), (0, {}, 0), (1, traceparent(False), 0), (1, {"traceparent": "00-no"}, 1)],
)
async def test_the_caller_decides_what_is_sampled_and_else_the_rate(
    word_model, collector, rate, headers, traces
):
    telemetry = {"otlp_endpoint": f"{collector.url}/v1/traces", "trace_sample_rate": rate}
    async with ObservedStack(word_model, telemetry=telemetry, split="never") as stack:
        assert (await stack.ask(headers=headers))[0] == 200
    names = ["prepare", "queue", "prefill", "decode", "POST /v1/completions"]
    assert [each.name for each in collector.spans] == names * traces


async def test_a_failed_request_is_an_error_span_and_is_logged_unasked(
    word_model, collector, json_lines
):
    telemetry = {"otlp_endpoint": collector.url}
    async with ObservedStack(
        word_model, step_ms=5, telemetry=telemetry, resume_wait_s=0.1
    ) as stack:
        asking = asyncio.create_task(stack.ask(max_tokens=2000, headers={"X-Request-Id": "lost"}))
        await eventually(lambda: stack.router.counts.split_sequences)
        while stack.workers:
            await stack.workers.pop().close()
        assert (await asking)[0] == 503
    request = collector.spans[-1]
    assert request.status.code == request.status.STATUS_CODE_ERROR
    (entry,) = (each for each in map(json.loads, json_lines()) if "request_id" in each)
    assert (entry["request_id"], entry["code"]) == ("lost", "worker_failed")


async def test_a_collector_that_is_gone_costs_one_warning_and_no_request(word_model, json_lines):
    with run_collector() as gone:
        telemetry = {"otlp_endpoint": gone.url}
    async with ObservedStack(word_model, telemetry=telemetry) as stack:
        assert (await stack.ask())[0] == 200
    assert sum("spans are dropped" in each for each in json_lines()) == 1


def test_a_router_without_tracing_does_not_import_it():
    code = "import sys, router.server; sys.exit(any('opentelemetry' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "endpoint", ["collector:4318", "file:///x", "http://", "http://a:secret@b"]
)
def test_an_endpoint_that_is_no_plain_url_is_refused_without_being_shown(endpoint):
    with pytest.raises(SetupError, match="otlp_endpoint must be a URL") as refusal:
        parse_config({"telemetry": {"otlp_endpoint": endpoint}})
    assert "secret" not in str(refusal.value)
