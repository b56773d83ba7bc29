"""An exception that one request raises ends that request, and disturbs no other."""

import asyncio
import itertools

import pytest

from router.dispatch.assignments import Assignments
from router.http.connection import ClientConnection
from router.text.detokenizer import Detokenizer
from router.text.reply_parser import ReplyParser
from tests.support.api_stack import HELLO, WEATHER, ApiStack
from tests.support.simulated import Cluster, in_virtual_time
from tests.support.waiting import eventually
from tests.support.workers import random_prompt
from worker.engines.paged.scheduler import Scheduler

CULPRIT = {"tenant": "culprit"}


def fail(*_, **__):
    raise ValueError("a secret " + "from the prompt")


def fail_when(monkeypatch, owner, method, condition):
    original = getattr(owner, method)

    def sometimes(*arguments, **keywords):
        return (fail if condition(*arguments) else original)(*arguments, **keywords)

    monkeypatch.setattr(owner, method, sometimes)


async def busy_cluster(**pool):
    cluster = await Cluster(split="always").start("prefill", "decode", **pool)
    others = [cluster.call(random_prompt(100, seed), 200) for seed in range(3)]
    await asyncio.sleep(0.5)
    return cluster, others, dict(cluster.routers[0].streams)


async def assert_undisturbed(cluster, others, streams):
    for call in others:
        assert (await call.succeeded()).trace.migrations == 0
    assert cluster.routers[0].streams == streams
    await cluster.settle()


@pytest.mark.parametrize("methods", [["on_token"], ["on_finish"], ["on_token", "on_error"]])
@in_virtual_time
async def test_a_listener_that_raises_ends_its_own_request(methods, caplog):
    cluster, others, streams = await busy_cluster()
    call = cluster.call(random_prompt(100, 9))
    for method in methods:
        setattr(call, method, fail)
    await assert_undisturbed(cluster, others, streams)
    if "on_error" not in methods:
        assert (await call.done()).error.status == 500
    assert "ValueError" in caplog.text
    assert "secret from" not in caplog.text


@pytest.mark.parametrize(
    ("method", "waits"), [("start", False), ("start", True), ("send_kv_ready", False)]
)
@in_virtual_time
async def test_a_request_that_cannot_be_sent_on_ends_alone(method, waits, monkeypatch):
    cluster, others, streams = await busy_cluster(max_sequences=3 if waits else 64)
    if waits:
        others += [cluster.call(random_prompt(100, seed), 200) for seed in range(20, 24)]
    fail_when(
        monkeypatch, Assignments, method, lambda _, state, *__: state.template.tenant == "culprit"
    )
    call = cluster.call(random_prompt(100, 9), order=CULPRIT)
    assert bool(cluster.routers[0].dispatcher.waiting_requests) == waits
    others.append(cluster.call(random_prompt(100, 10)))
    await assert_undisturbed(cluster, others, streams)
    assert (await call.done()).error.status == 500


@pytest.mark.parametrize("when_kv_is_ready", [False, True])
@in_virtual_time
async def test_an_order_that_the_engine_cannot_take_ends_alone(
    when_kv_is_ready, monkeypatch, caplog
):
    def is_culprit(_, order, __):
        return order.tenant == "culprit" and (not when_kv_is_ready or order.ticket)

    cluster, others, streams = await busy_cluster()
    fail_when(monkeypatch, Scheduler, "add", is_culprit)
    call = await cluster.call(random_prompt(100, 9), order=CULPRIT).done()
    await assert_undisturbed(cluster, others, streams)
    assert call.error.code == "worker_failed"
    assert "secret from" not in caplog.text


@in_virtual_time
async def test_an_unexpected_error_in_borrowing_kv_is_a_cache_miss(monkeypatch):
    monkeypatch.setattr("kvtransfer.exchange.Exchange.borrow", fail)
    cluster = await Cluster(split="never").start("decode", "decode")
    prompt = random_prompt(8000)
    calls = [cluster.call([*prompt, 100 + number], 200) for number in range(40)]
    for call in calls:
        await call.succeeded()
    assert all(cluster.load(each).computed_prompt_tokens >= 8000 for each in cluster.workers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("owner", "method"), [(Detokenizer, "push"), (Detokenizer, "flush"), (ReplyParser, "push")]
)
async def test_a_client_is_told_of_an_error_in_making_its_text(
    word_model, monkeypatch, owner, method, stream
):
    async with ApiStack(word_model, step_ms=2) as stack:
        dispatcher = stack.router.model.dispatcher
        workers = dict(dispatcher.workers)
        other = asyncio.create_task(stack.greedy("good day", 150))
        await eventually(lambda: stack.load("decode").context_tokens > 5)
        spared = next(iter(dispatcher._assignments.request_of.values())).listener._detokenizer
        calls = itertools.count()
        fail_when(
            monkeypatch,
            owner,
            method,
            lambda self, *_: self is not spared and (method == "flush" or next(calls) > 3),
        )
        body = {"messages": HELLO, "tools": [WEATHER], "max_tokens": 10, "stream": stream}
        status, reply = await stack.post("/v1/chat/completions", body)
        events = reply if status == 200 else [reply]
        (error,) = [each["error"] for each in events if "error" in each]
        assert error["message"] == "internal error"
        assert (len((await other).tokens), (await other).trace["migrations"]) == (150, 0)
        assert dispatcher.workers == workers
        await stack.wait_until_idle()


async def test_a_connection_that_cannot_be_written_to_costs_no_other_its_text(
    word_model, monkeypatch
):
    async def read(stack):
        body = {"prompt": "good day", "max_tokens": 100, "temperature": 0, "stream": True}
        _, events = await stack.post("/v1/completions", body)
        return "".join(each["choices"][0]["text"] for each in events[:-1])

    async with ApiStack(word_model, step_ms=2) as stack:
        expected = await read(stack)
        writes = itertools.count()
        fail_when(monkeypatch, ClientConnection, "write_chunk", lambda *_: next(writes) == 100)
        texts = await asyncio.gather(*(read(stack) for _ in range(4)), return_exceptions=True)
        assert [each for each in texts if isinstance(each, str)] == [expected] * 3
        await stack.wait_until_idle()
