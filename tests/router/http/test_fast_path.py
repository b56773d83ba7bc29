"""What is lost with Serve's layers and made good here, and the writes that pass ASGI by."""

import asyncio
import json
import socket
from unittest import mock

import pytest
import uvloop
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from router.api.openai.formats import CompletionFormat
from router.http.connection import ClientConnection
from tests.support.api_stack import ApiStack, sse_data
from tests.support.stack import MODEL
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import eventually
from tests.support.word_model import ids_of, save_word_tokenizer

STREAM = {"prompt": "a", "max_tokens": 40, "temperature": 0, "stream": True}


def text_of(events, index=0):
    choices = [choice for event in events[:-1] for choice in event["choices"]]
    return "".join(choice["text"] for choice in choices if choice["index"] == index)


async def test_a_stream_is_the_same_with_few_sends_as_with_one_for_each_step(word_model):
    texts, sends = {}, {}
    for fast_path in (True, False):
        spy = mock.patch.object(
            RequestResponseCycle, "send", autospec=True, side_effect=RequestResponseCycle.send
        )
        async with ApiStack(word_model, step_ms=5, fast_path=fast_path) as stack:
            with spy as send:
                body = STREAM | {"n": 2, "temperature": 1, "seed": 1}
                _, events = await stack.post("/v1/completions", body)
        texts[fast_path], sends[fast_path] = (
            [text_of(events, 0), text_of(events, 1)],
            send.call_count,
        )
        assert events[-1] == "[DONE]"
    assert texts[True] == texts[False]
    assert sends[True] == 3 < sends[False]


async def test_a_frames_tokens_are_written_with_no_other_frame_and_no_timer(word_model):
    async with ApiStack(word_model, step_ms=5, split="never") as stack:
        dispatcher, held, written = stack.router.model.dispatcher, [], []
        on_frame = dispatcher.on_frame
        dispatcher.on_frame = lambda *frame: held.append(frame)
        asking = asyncio.ensure_future(stack.http.post("/v1/completions", json=STREAM))
        await eventually(lambda: any(frame.endings for _, frame in held))
        first, *middle, last = [each for each in held if each[1].token_ids]
        on_frame(*first)
        response = await asking
        with mock.patch.object(
            ClientConnection, "write_chunk", lambda _, data: written.append(data.decode())
        ):
            for worker, frame in middle:
                on_frame(worker, frame)
                await asyncio.sleep(0)
                (event,) = sse_data(written.pop())
                assert ids_of(event["choices"][0]["text"]) == frame.token_ids
        on_frame(*last)
        assert sse_data(await response.text())[-1] == "[DONE]"
    assert middle


@pytest.mark.model
async def test_a_few_logprobs_are_written_at_once_and_many_by_a_thread(tmp_path):
    model = save_word_tokenizer(save_tiny_model(tmp_path, "llama"))
    body = STREAM | {"max_tokens": 140, "logprobs": 2, "ignore_eos": True}
    async with ApiStack(model, "builtin", split="never") as stack:
        dispatcher, held = stack.router.model.dispatcher, []
        with mock.patch.object(dispatcher, "on_frame", lambda *frame: held.append(frame)):
            asking = asyncio.ensure_future(stack.http.post("/v1/completions", json=body))
            await eventually(lambda: any(frame.endings for _, frame in held))
        first, second, *many, last = frames = [each for each in held if each[1].token_ids]
        dispatcher.on_frame(*first)
        response, direct_writes = await asking, []
        for burst in ([second], many):
            with mock.patch.object(
                ClientConnection,
                "write_chunk",
                autospec=True,
                side_effect=ClientConnection.write_chunk,
            ) as write:
                for frame in burst:
                    dispatcher.on_frame(*frame)
                await asyncio.sleep(0)
            direct_writes.append(write.call_count)
        dispatcher.on_frame(*last)
        *events, _ = sse_data(await response.text())
    assert direct_writes == [1, 0]
    written = [
        each for event in events for each in event["choices"][0]["logprobs"]["token_logprobs"]
    ]
    assert written == [each.logprob for _, frame in frames for each in frame.logprobs]


@pytest.mark.parametrize("path", ["/v1/completions", f"/v2/models/{MODEL}/generate"])
async def test_a_request_id_comes_back_or_is_made_up(word_model, path):
    async with ApiStack(word_model) as stack:
        ids = []
        for headers in ({"X-Request-Id": "mine"}, {}, {}):
            for body in ({"prompt": "a", "text_input": "a", "max_tokens": 1}, {}):
                async with stack.http.post(path, json=body, headers=headers) as response:
                    assert response.status == (200 if body else 400)
                    ids += response.headers.getall("x-request-id")
    assert ids[:2] == ["mine", "mine"]
    assert len(set(ids[2:])) == len(ids[2:]) == 4


async def test_draining_waits_for_the_last_byte_of_a_stream(word_model):
    async with ApiStack(word_model, step_ms=10) as stack:
        response = await stack.http.post("/v1/completions", json=STREAM)
        await stack.router.fast_path.drain()
        await stack.router.model.connections.close()
        assert sse_data(await response.text())[-1] == "[DONE]"


async def test_a_bug_in_the_middle_of_a_stream_ends_that_one_alone(word_model):
    events = CompletionFormat.events

    def breaking(self, delta):
        if self.generation.prompt_tokens == 2 and self.generation.choices[0].tokens > 5:
            raise KeyError
        return events(self, delta)

    async with ApiStack(word_model, step_ms=5) as stack:
        with mock.patch.object(CompletionFormat, "events", breaking):
            asked = [stack.post("/v1/completions", STREAM | {"prompt": p}) for p in ("a a", "a")]
            (_, broken), (_, whole) = await asyncio.gather(*asked)
        await stack.wait_until_idle()
    assert broken[-1]["error"]["message"] == "internal error"
    assert len(text_of(whole).split()) == 40


async def test_pipelined_requests_are_answered_in_turn(word_model):
    def request(max_tokens, last_header):
        data = json.dumps(STREAM | {"max_tokens": max_tokens}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n%b\r\n\r\n"
        return head % (len(data), last_header) + data

    async with ApiStack(word_model, step_ms=2) as stack:
        reader, writer = await asyncio.open_connection(*stack.listener.getsockname())
        writer.write(request(20, b"host: a") + request(7, b"connection: close"))
        _, *responses = (await reader.read()).decode().split("HTTP/1.1 200 OK")
        writer.close()
        await eventually(lambda: not stack.router.fast_path.open_requests)
    lines = [[line for line in each.splitlines() if line.startswith("data")] for each in responses]
    assert [len(text_of(sse_data("\n".join(each))).split()) for each in lines] == [20, 7]


def test_a_write_is_dropped_between_a_connections_end_and_the_news_of_it():
    async def write_to_nobody():
        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, ours)
        connection = ClientConnection(transport)
        theirs.close()
        connection.write_chunk(b"finds it broken")
        assert connection.is_closing()
        connection.write_chunk(b"more")
        connection.write(b"the end")

    # The loop of a replica, some releases of which would raise an error.
    uvloop.run(write_to_nobody())
