"""Whole runs, against a router and workers in this process."""

import asyncio
import json
import signal
import sys
from collections import Counter
from itertools import groupby

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from cluster.tools.batch import sender
from cluster.tools.batch.output_file import open_output
from cluster.tools.batch.run import run_batch
from protocol.errors import SetupError
from protocol.tokens import order_tokens
from tests.cluster.tools.batch.files import results, row, write_rows
from tests.router.conftest import words  # noqa: F401 (a fixture)
from tests.support.api_stack import HELLO, ApiStack, key_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture
def stack(words):  # noqa: F811
    words.orders.clear()
    return words


async def run(server, folder, rows, key="", **options):
    url = server if isinstance(server, str) else server.url
    paths = write_rows(folder / "in.jsonl", rows), folder / "out.jsonl"
    progress = await run_batch(*paths, url, key, **{"max_concurrency": 64} | options)
    return progress, results(paths[1])


async def test_each_route_gives_the_reply_that_a_direct_request_gets(stack, tmp_path):
    chat = {"messages": HELLO, "max_tokens": 4, "temperature": 0, "stream": True}
    rows = [
        row("text", priority=-5),
        {"custom_id": "chat", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": 3, "url": "/v1/responses", "body": {"input": "hi", "max_output_tokens": 4}},
    ]
    progress, written = await run(stack, tmp_path, rows)
    assert {order.priority for order in stack.orders} == {-10_000}
    assert {(each["error"], each["response"]["status_code"]) for each in written} == {(None, 200)}
    bodies = {each["custom_id"]: each["response"]["body"] for each in written}
    _, direct = await stack.post("/v1/chat/completions", chat | {"stream": False})
    assert (bodies["chat"].keys(), bodies["chat"]["choices"]) == (direct.keys(), direct["choices"])
    assert (bodies["text"]["object"], bodies[3]["object"]) == ("text_completion", "response")
    assert "3 of 3 rows succeeded" in progress.summary()
    assert "12 output tokens" in progress.summary()


async def test_bad_rows_become_errors_once_and_run_when_they_are_corrected(stack, tmp_path):
    rows = [row("a"), '{"custom_id": "b", ', row("a", "sun"), row("d", n=0), row("e")]
    for _ in range(2):
        progress, written = await run(stack, tmp_path, rows)
        assert (len(written), progress.failed_rows, len(stack.orders)) == (5, 3, 2)
    failed = {each["error"]["line"]: each for each in written if each["error"]}
    assert (failed[2]["response"], failed[2]["error"]["code"]) == (None, "invalid_row")
    assert failed[3]["error"]["message"] == "line 1 has the same custom_id"
    assert (failed[4]["custom_id"], failed[4]["response"]["status_code"]) == ("d", 400)
    progress, written = await run(stack, tmp_path, [row(name) for name in "edcba"])
    assert sorted(each["custom_id"] for each in written if not each["error"]) == [*"abcde"]
    assert (progress.done_rows, progress.failed_rows, len(stack.orders)) == (5, 0, 5)


@pytest.mark.parametrize(("kept_bytes", "resent"), [(0, 2), (5, 2), (80, 2), (-1, 1)])
async def test_a_run_resumes_from_wherever_its_output_was_cut(stack, tmp_path, kept_bytes, resent):
    rows, output = [row(name) for name in "abcd"], tmp_path / "out.jsonl"
    await run(stack, tmp_path, rows)
    first, second, third, _ = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second + third[:kept_bytes])
    _, written = await run(stack, tmp_path, rows)
    assert sorted(each["custom_id"] for each in written) == [*"abcd"]
    assert len(stack.orders) == 4 + resent
    assert output.read_bytes().startswith(first + second)


async def test_an_output_file_that_is_not_this_runs_is_left_alone(stack, tmp_path):
    output = tmp_path / "out.jsonl"
    await run(stack, tmp_path, [row("a", "sun")])
    for data in (output.read_bytes(), b"my notes", json.dumps(row("a")).encode()):
        output.write_bytes(data)
        with pytest.raises(SetupError, match=r"line 1: .* choose another output file"):
            await run(stack, tmp_path, [row("a", "river")])
        assert output.read_bytes() == data
    with open_output(output), pytest.raises(SetupError, match="another baton batch"):
        await run(stack, tmp_path, [row("a")])


async def test_a_run_in_which_every_row_would_fail_does_not_start(stack, tmp_path):
    for rows, cause in (
        ([], "has no rows"),
        ([{"prompt": "river"}], "line 1: custom_id"),
        ([row("a", model="gpt-4o")], "use --model"),
    ):
        with pytest.raises(SetupError, match=cause):
            await run(stack, tmp_path, rows)
    with pytest.raises(SetupError, match="cannot get"):
        await run(f"{stack.url}/elsewhere", tmp_path, [row("a")])
    assert not (tmp_path / "out.jsonl").exists()
    _, (written,) = await run(stack, tmp_path, [row("a", model="gpt-4o")], model="ensemble")
    assert written["response"]["body"]["model"] == "ensemble"


async def test_rows_with_one_prefix_are_sent_together(stack, tmp_path):
    rows = [row(i, "sun " * 100 + f"w{100 + i % 3} " * 100 + f"w{200 + i}") for i in range(12)]
    await run(stack, tmp_path, rows, max_concurrency=1)
    documents = [order_tokens(order)[150] for order in stack.orders]
    assert [len(list(group)) for _, group in groupby(documents)] == [4, 4, 4]


async def test_a_tenants_limit_slows_a_run_and_fails_no_row(word_model, tmp_path):
    rows, tenants = [row(i) for i in range(30)], {"a": {"max_concurrent_requests": 2}}
    async with ApiStack(word_model, step_ms=2, tenants=tenants) as limited:
        with pytest.raises(SetupError, match="set OPENAI_API_KEY"):
            await run(limited, tmp_path, rows)
        progress, written = await run(limited, tmp_path, rows, key_of("a"))
    assert (len(written), progress.failed_rows, len(limited.orders)) == (30, 0, 30)


async def test_a_failing_request_becomes_an_error_but_an_outage_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "_MAX_BACKOFF_S", 0.005)
    monkeypatch.setattr(sender, "MAX_OUTAGE_S", 0.2)
    tries = Counter()

    async def answer(request):
        if request.method == "GET":
            return web.json_response({"data": [{"id": "tiny"}]})
        tries[prompt := (await request.json())["prompt"]] += 1
        if prompt == "fails":
            error = {"code": "worker_failed", "message": "the request failed"}
            return web.json_response({"error": error}, status=503)
        # This is how HAProxy answers while it has no router.
        is_down = prompt == "down" or tries[prompt] < 3
        return web.Response(status=500) if is_down else web.json_response({"choices": []})

    (app := web.Application()).router.add_route("*", "/{path:.*}", answer)
    async with LocalServer(app) as server:
        url, rows = str(server.make_url("")), [row(name, name) for name in ("fails", "recovers")]
        _, written = await run(url, tmp_path, rows)
        codes = {each["custom_id"]: each["error"] and each["error"]["code"] for each in written}
        assert codes == {"fails": "worker_failed", "recovers": None}
        assert tries == {"fails": sender.MAX_FAILURES, "recovers": 3}
        with pytest.raises(SetupError, match=r"unavailable .* again to resume"):
            await run(url, tmp_path, [*rows, row("down", "down")])
    assert results(tmp_path / "out.jsonl") == written


async def run_command(stack, folder, name, stop_at_bytes=None, number=signal.SIGKILL):
    """Returns the exit status, what was printed, and the most memory that the command held."""
    output = folder / f"{name}.out"
    command = ["batch", folder / name, "-o", output, "--url", stack.url]
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "cluster.cli", *command],
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    watched, peak_bytes = psutil.Process(process.pid), 0
    while process.returncode is None:
        stack.orders.clear()
        try:
            peak_bytes = max(peak_bytes, watched.memory_info().rss)
        except psutil.NoSuchProcess:
            break
        if stop_at_bytes and output.exists() and output.stat().st_size > stop_at_bytes:
            process.send_signal(number)
            break
        await asyncio.sleep(0.05)
    printed, _ = await process.communicate()
    await eventually(lambda: not stack.router.fast_path.open_requests)
    return process.returncode, printed.decode(), peak_bytes


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_20000_rows_killed_twice_end_with_each_row_once_in_flat_memory(stack, tmp_path):
    def rows(count):
        # The padding makes the larger file 80 MB, which would show if rows were kept in memory.
        return [row(i, [30 + i // 400, 30 + i % 400], user="x" * 4000) for i in range(count)]

    write_rows(tmp_path / "small", [*rows(2000), "not JSON"])
    status, printed, _ = await run_command(stack, tmp_path, "small", 1000, signal.SIGINT)
    assert (status, "again to resume" in printed) == (130, True)
    status, printed, small_bytes = await run_command(stack, tmp_path, "small")
    assert (status, "2,000 of 2,001 rows succeeded, and 1 failed" in printed) == (3, True)

    write_rows(tmp_path / "large", rows(20_000))
    row_bytes = (tmp_path / "small.out").stat().st_size / 2000
    runs = [
        await run_command(stack, tmp_path, "large", stop_at_bytes)
        for stop_at_bytes in (5000 * row_bytes, 12_000 * row_bytes, None)
    ]
    assert [status for status, _, _ in runs] == [-signal.SIGKILL, -signal.SIGKILL, 0]
    written = results(tmp_path / "large.out")
    assert sorted(each["custom_id"] for each in written) == [*range(20_000)]
    texts = {e["custom_id"]: e["response"]["body"]["choices"][0]["text"] for e in written}
    for each in rows(20_000)[::500]:
        _, direct = await stack.post(each["url"], each["body"])
        assert texts[each["custom_id"]] == direct["choices"][0]["text"]
    peaks = [peak_bytes for _, _, peak_bytes in runs]
    print(f"peak memory: {small_bytes:,} bytes for 2,000 rows, and {peaks} for 20,000")
    assert max(peaks) < small_bytes + (10 << 20)
