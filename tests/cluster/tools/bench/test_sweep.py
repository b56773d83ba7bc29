"""`baton bench` against a real router, and against servers that behave otherwise."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from cluster.tools.bench.sweep import Target, sweep
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import Workload
from protocol.errors import SetupError
from router.settings import SloSettings
from tests.support.cluster import free_port
from tests.support.stack import Stack
from tests.support.workers import worker_spec


async def run(url, workload, *loads, requests=6, **target):
    return await sweep(Target(url, **target), Traffic(workload, requests), loads, SloSettings())


async def test_each_point_of_a_sweep_has_matched_lengths_and_a_cold_cache(word_model):
    specs = [worker_spec(word_model, role) for role in ("prefill", "decode")]
    async with Stack(*specs, split="always") as stack:
        loads = Load(concurrency=1), Load(concurrency=1), Load(rate_rps=500)
        report = await run(stack.url, Workload(80, 7, 64), *loads, requests=40, token_ids=True)
        chat = await run(f"{stack.url}/v1/", Workload(20, 3), Load(concurrency=2))
    first, again, paced = json.loads(report.to_json())["runs"]
    assert (first["concurrency"], paced["rate_rps"]) == (1, 500)
    assert (first["completed"], first["errors"], first["split_rate"]) == (40, {}, 1)
    assert first["output_tokens_per_s"] / first["total_tokens_per_s"] == pytest.approx(7 / 87, 1e-3)
    assert 0.48 <= first["hit_rate"] == again["hit_rate"] < 0.6
    assert chat.runs[0].summary.completed == 6


ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": None}
TEXT = {"choices": [{"delta": {"content": "three whole tokens"}}]}


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": tokens}}


@pytest.mark.parametrize(
    ("status", "events", "counts", "error"),
    [
        (200, [ROLE, TEXT, usage(3)], (6, 0, 0), None),
        (200, [TEXT, usage(2)], (6, 0, 0), "does the server honour ignore_eos"),
        (200, [ROLE, usage(3)], (0, 0, 6), "without usage"),
        (200, [TEXT], (0, 0, 6), "without usage"),
        (200, [TEXT, {"error": {"message": "it\x1b[2J broke"}}], (0, 0, 6), "it [2J broke"),
        (200, [[1]], (0, 0, 6), "not an OpenAI stream"),
        (429, [], (0, 6, 0), "HTTP 429"),
        (500, [], (0, 0, 6), "HTTP 500"),
    ],
)
async def test_tokens_are_counted_from_usage_and_errors_are_told(status, events, counts, error):
    async def reply(request):
        assert request.headers["Authorization"] == "Bearer key"
        assert (await request.json())["ignore_eos"]
        text = "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in events)
        return web.Response(status=status, text=f": hello\n\n{text}data: [DONE]\n\n")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", reply)
    async with Server(app) as server:
        url = str(server.make_url(""))
        report = await run(url, Workload(20, 3), Load(concurrency=2), model="m", api_key="key")
    summary = report.runs[0].summary
    assert (summary.completed, summary.rejected, summary.failed) == counts
    assert [error in each for each in summary.errors] == ([True] if error else [])


@pytest.mark.parametrize(
    ("url", "cause"), [("127.0.0.1:{}", "cannot get"), ("ftp://127.0.0.1:{}", "not an http")]
)
async def test_a_server_that_is_not_there_gets_one_line(url, cause):
    with pytest.raises(SetupError, match=cause):
        await run(url.format(free_port()), Workload(1, 1), Load(concurrency=1))
