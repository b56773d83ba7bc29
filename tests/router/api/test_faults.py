"""Clients that are slow, huge or careless, and faults after the first byte."""

import asyncio
import gc
import json
import logging
import socket
import threading
from unittest import mock

import openai
import pytest

from protocol.errors import RequestError
from protocol.logs import log
from protocol.worker_pb2 import WorkOrder
from router.api.openai.formats import ChatFormat
from router.dispatch.request_state import RequestState
from router.generation.threads import PreprocessingThreads
from router.text.bounded_json import MAX_BODY_BYTES, Body
from router.text.codec import Codec
from tests.support.api_stack import HELLO, ApiStack, sse_data
from tests.support.stack import MODEL
from tests.support.waiting import DEADLINE_S, eventually

LONG_STREAM = {"prompt": "a", "max_tokens": 4000, "n": 4, "stream": True}


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == log.name]


async def send_and_read_nothing(stack, body, missing_bytes=0):
    """With socket buffers so small that a few events fill them."""
    listener = stack.listener
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    client, loop = socket.socket(), asyncio.get_running_loop()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.setblocking(False)
    await loop.sock_connect(client, listener.getsockname())
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
    await loop.sock_sendall(client, head % (len(data) + missing_bytes) + data)
    return client


async def read_to_the_end(client):
    reader, writer = await asyncio.open_connection(sock=client)
    text = (await reader.read()).decode()
    writer.close()
    return text


@pytest.mark.parametrize("fast_path", [True, False])
async def test_a_client_that_falls_behind_loses_its_work_and_is_told(word_model, fast_path):
    api = {"max_unread_tokens": 200}
    async with ApiStack(word_model, step_ms=1, api=api, fast_path=fast_path) as stack:
        client = await send_and_read_nothing(stack, LONG_STREAM)
        await eventually(lambda: stack.load("decode").active_requests)
        assert len((await stack.greedy([7], 50)).tokens) == 50
        await stack.wait_until_idle()
        text = await read_to_the_end(client)
    events = sse_data("\n".join(line for line in text.splitlines() if line.startswith("data")))
    assert events[-1]["error"]["code"] == "slow_client"
    assert sum(len(event["choices"][0]["text"].split()) for event in events[:-1]) < 4000


@pytest.mark.parametrize("fast_path", [True, False])
async def test_a_client_that_reads_nothing_is_cut_off(word_model, logged, fast_path):
    api = {"client_timeout_s": 0.3, "access_log": True}
    async with ApiStack(word_model, step_ms=5, api=api, fast_path=fast_path) as stack:
        client = await send_and_read_nothing(stack, LONG_STREAM)
        await eventually(lambda: any("outcome=slow_client" in line for line in logged()))
        await stack.wait_until_idle()
        assert "[DONE]" not in await read_to_the_end(client)
        # One that reads may stream for far longer than that.
        _, events = await stack.post("/v1/completions", LONG_STREAM | {"max_tokens": 150})
        assert events[-1] == "[DONE]"


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_goes_stops_its_work(word_model, logged, fast_path, stream):
    async with ApiStack(
        word_model, step_ms=20, api={"access_log": True}, fast_path=fast_path
    ) as stack:
        client = await send_and_read_nothing(stack, LONG_STREAM | {"stream": stream})
        await eventually(lambda: stack.load("decode").active_requests)
        client.close()
        await eventually(lambda: any("outcome=cancelled" in line for line in logged()))
        await stack.wait_until_idle()


async def test_a_body_that_never_ends_is_given_up_on(word_model):
    async with ApiStack(word_model, api={"client_timeout_s": 0.05}) as stack:
        client = await send_and_read_nothing(stack, {"prompt": "a"}, missing_bytes=1)
        assert (await read_to_the_end(client)).startswith("HTTP/1.1 408")


async def test_other_requests_are_served_while_huge_prompts_are_tokenised(word_model):
    entered, may_go_on, encode = threading.Event(), threading.Event(), Codec.encode

    def held_up(codec, text, *args, **options):
        if len(text) > 300_000:
            assert threading.current_thread() is not threading.main_thread()
            entered.set()
            may_go_on.wait(DEADLINE_S)
        return encode(codec, text, *args, **options)

    async with ApiStack(word_model) as stack:
        with mock.patch.object(Codec, "encode", held_up):
            body = {"prompt": "a " * 200_000}
            huge = asyncio.gather(*(stack.post("/v1/completions", body) for _ in range(6)))
            await eventually(entered.is_set)
            for prompt in ("a", "a " * 3000):
                assert (await stack.complete(prompt)).usage.completion_tokens == 8
            assert not huge.done()
            may_go_on.set()
            assert {answer["error"]["code"] for _, answer in await huge} == {
                "context_length_exceeded"
            }


async def test_a_tenants_backlog_of_bodies_is_bounded_and_holds_up_no_other_tenant():
    threads, may_go_on, order = PreprocessingThreads(is_shared=True), threading.Event(), []
    body = Body(bytes(MAX_BODY_BYTES), objects=1)

    def prepare(tenant):
        def work():
            may_go_on.wait(DEADLINE_S)
            order.append(tenant)

        return asyncio.create_task(threads.prepare(work, body, tenant, asyncio.Event().wait))

    # Seven of these are more than half of the 192 MiB that large bodies may have.
    *served, refused, other = map(prepare, "aaaaaaaab")
    with pytest.raises(RequestError, match="overloaded"):
        await refused
    may_go_on.set()
    await asyncio.gather(*served, other)
    await prepare("a")
    assert "".join(order) == "abaaaaaaa"


async def test_a_request_frees_its_prompt_without_the_cycle_collector(word_model):
    def states():
        return sum(type(each) is RequestState for each in gc.get_objects())

    async with ApiStack(word_model) as stack:
        gc.disable()
        try:
            before = states()
            for stream in (False, True):
                await stack.post("/v1/completions", {"prompt": "a", "n": 2, "stream": stream})
            await stack.wait_until_idle()
            assert states() == before
        finally:
            gc.enable()


async def test_a_fault_after_the_first_byte_ends_every_kind_of_stream_in_an_error(word_model):
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "n": 2},
        "/v1/responses": {"input": "a"},
        f"/v2/models/{MODEL}/generate_stream": {"text_input": "a", "max_tokens": 4000},
    }
    async with ApiStack(word_model, step_ms=5, resume_wait_s=0.1) as stack:
        streams = [await stack.http.post(p, json=b | {"stream": True}) for p, b in bodies.items()]
        official = await stack.client.responses.create(model=MODEL, input="a", stream=True)
        for worker in stack.workers:
            await worker.close()
        chat, responses, triton = [sse_data(await each.text()) for each in streams]
        with pytest.raises(openai.APIError, match="failed"):
            [event async for event in official]
        assert (await stack.http.get("/v2/health/ready")).status == 503
    assert chat[-1]["error"]["code"] == "worker_failed"
    assert not any(event["choices"][0]["finish_reason"] for event in chat[:-1])
    assert [event["type"] for event in responses[-2:]] == ["error", "response.failed"]
    assert triton[-1] == {"error": chat[-1]["error"]["message"]}
    assert not any(part in str(chat[-1]) for w in stack.workers for part in w.address.split(":"))


@pytest.mark.parametrize("stream", [False, True])
async def test_our_own_bug_is_a_500_that_shows_and_logs_no_prompt(word_model, logged, stream):
    messages = [{"role": "user", "content": (secret := "river " + "sun")}]
    async with ApiStack(word_model) as stack:
        with mock.patch.object(ChatFormat, "_choice", side_effect=KeyError(secret)):
            body = {"messages": messages, "stream": stream, "max_tokens": 1000 if stream else 1}
            status, answer = await stack.post("/v1/chat/completions", body)
        await stack.wait_until_idle()
    error = (answer[-1] if stream else answer)["error"]
    assert (status, error["message"]) == (200 if stream else 500, "internal error")
    assert "KeyError" in "".join(logged())
    assert secret not in "".join(logged())


async def test_a_reused_request_id_is_only_logged_and_stays_one_line(word_model, logged):
    async with ApiStack(word_model, step_ms=1, api={"access_log": True}) as stack:
        headers = {"X-Request-Id": "same\t' tenant=\x85\u2028"}
        bodies = [{"prompt": "river", "max_tokens": n, "request_id": "same"} for n in (5, 9)]
        answers = await asyncio.gather(*(stack.post("/v1/completions", b, headers) for b in bodies))
        await eventually(lambda: sum("outcome=ok" in line for line in logged()) == 2)
    assert [answer["usage"]["completion_tokens"] for _, answer in answers] == [5, 9]
    assert len({answer["id"] for _, answer in answers}) == 2
    lines = [line for line in logged() if "same" in line]
    assert [line.isascii() and line.isprintable() for line in lines] == [True, True]
    assert "river" not in "".join(logged())


async def test_nothing_that_a_client_sends_names_a_worker_or_a_ticket(word_model):
    async with ApiStack(word_model) as stack:
        body = {"prompt": "a", "seed": 1, "max_tokens": 4}
        address = stack.worker("decode").address
        forged = dict.fromkeys(WorkOrder.DESCRIPTOR.fields_by_name, address)
        del forged["cache_salt"], forged["priority"]
        forged |= {"kv_transfer_params": {"remote_host": address}, "bootstrap_host": address}
        headers = {"X-Baton-Worker": address, "X-Prefiller-Host-Port": address}
        await stack.post("/v1/completions", body)
        assert (await stack.post("/v1/completions", body | forged, headers))[0] == 200
    for order in stack.orders:
        order.ClearField("due_in_ms")
    assert stack.orders[0] == stack.orders[1]
