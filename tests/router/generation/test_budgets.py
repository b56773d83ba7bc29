"""What requests make a router hold is bounded in bytes, and is given back however they end."""

import asyncio
import gc
import json
import socket
import threading
from unittest import mock

import pytest

from protocol.errors import RequestError
from router.generation.budget import SMALL_BYTES, Budget, Claim
from router.http import handlers, responses
from router.text.bounded_json import MAX_BODY_BYTES, Body
from router.text.codec import Codec
from tests.support.api_stack import HELLO, ApiStack
from tests.support.waiting import DEADLINE_S, eventually

MIB = 1 << 20
SPACES = " " * (5 * MIB)


@pytest.fixture
def budgets(monkeypatch):
    """Those of the next router, which has room for two uploads of 5 MiB."""
    made = []

    def make(*args, **options):
        made.append(Budget(*args, **options))
        return made[-1]

    monkeypatch.setattr(handlers, "Budget", make)
    monkeypatch.setattr(handlers, "MAX_ARRIVING_BYTES", 16 * MIB)
    return made


async def send(stack, path, data, framing=None):
    """The request's head and `data`, which need not be its whole body."""
    reader, writer = await asyncio.open_connection(*stack.listener.getsockname())
    framing = framing or f"content-length: {len(data)}"
    writer.write(f"POST {path} HTTP/1.1\r\n{framing}\r\n\r\n".encode() + data)
    await writer.drain()
    return reader, writer


def test_large_claims_leave_room_for_small_ones_and_a_refused_one_keeps_its_size():
    budget = Budget("things", 8 * SMALL_BYTES)
    with Claim(budget, "") as large, Claim(budget, "") as small:
        large.resize(6 * SMALL_BYTES)
        small.resize(SMALL_BYTES)
        with pytest.raises(RequestError, match="memory for things has no room") as refusal:
            small.grow(1)
        assert (refusal.value.status, budget.used_bytes) == (429, 7 * SMALL_BYTES)
    assert budget.used_bytes == 0
    with pytest.raises(RequestError, match="has gone"):
        large.grow(1)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("is_chunked", [True, False])
async def test_stalled_uploads_are_bounded_and_keep_no_small_request_out(
    word_model, budgets, is_chunked, fast_path
):
    data, framing = SPACES.encode(), f"content-length: {len(SPACES) + 2}"
    if is_chunked:
        data, framing = b"%x\r\n%b\r\n" % (len(data), data), "transfer-encoding: chunked"
    async with ApiStack(word_model, fast_path=fast_path) as stack:
        arriving = budgets[0]
        stalled = [await send(stack, "/v1/completions", data, framing) for _ in range(2)]
        await eventually(lambda: arriving.used_bytes == 2 * len(SPACES))
        refused = await send(stack, "/tokenize", data, framing)
        assert b" 429 " in await refused[0].readline()
        assert b"bodies still arriving" in await refused[0].readuntil(b"}}")
        assert (await stack.post("/tokenize", {"prompt": "river " * 100_000}))[0] == 200
        for _, writer in (*stalled, refused):
            writer.close()
        await eventually(lambda: not arriving.used_bytes)


async def test_a_refused_upload_may_be_finished_but_not_kept_open(word_model, monkeypatch):
    async with ApiStack(word_model) as stack:
        reader, writer = await send(stack, "/tokenize", bytes(MAX_BODY_BYTES + 1))
        assert (await reader.readuntil(b"}}")).startswith(b"HTTP/1.1 413")
        monkeypatch.setattr(responses, "LINGER_S", 0.1)
        writer.write(b"POST /tokenize HTTP/1.1\r\ncontent-length: 99999999\r\n\r\n")
        assert (await reader.readuntil(b"}}")).startswith(b"HTTP/1.1 413")
        # Each byte would restart the server's own timer for idle connections.
        closed = asyncio.create_task(reader.read())
        await eventually(lambda: closed.done() or writer.write(b" "))
        await asyncio.gather(closed, return_exceptions=True)
        writer.close()


async def test_a_body_that_trickles_for_ever_loses_its_connection(word_model):
    async with ApiStack(word_model, api={"client_timeout_s": 0.2}) as stack:
        reader, writer = await send(stack, "/tokenize", b"", "transfer-encoding: chunked")
        answer = asyncio.create_task(reader.readuntil(b"}}"))
        while not answer.done():
            writer.write(b"1\r\n \r\n")
            await asyncio.wait([answer], timeout=0.03)
        writer.close()
    assert answer.result().startswith(b"HTTP/1.1 408")
    assert b"connection: close" in answer.result()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "guided_regex": "a" * 100_000}),
        ("/v1/chat/completions", {"messages": HELLO, "guided_regex": "a" * 100_000}),
        ("/v1/completions", {"prompt": "a", "logit_bias": dict.fromkeys(range(500), 1)}),
        ("/v1/completions", {"prompt": [7] * 4000}),
        ("/v1/completions", {"prompt": "a" + " " * 20_000, "echo": True}),
    ],
    ids=["grammar", "chat", "logit_bias", "prompt", "echo"],
)
async def test_what_choices_share_is_counted_for_each_before_any_is_built(word_model, path, body):
    async with ApiStack(word_model, api={"request_memory_mib": 2}) as stack:
        status, answer = await stack.post(path, body | {"n": 128})
        assert (status, stack.orders) == (413, [])
        assert "api.request_memory_mib" in answer["error"]["message"]
        await stack.post(path, body | {"n": 2, "max_tokens": 1})
        assert stack.orders


async def test_a_request_is_refused_until_those_under_way_have_ended(word_model, budgets):
    body = {"prompt": [7] * 2000, "n": 32, "ignore_eos": True}
    async with ApiStack(word_model, step_ms=1, api={"request_memory_mib": 1}) as stack:
        stream = await stack.http.post(
            "/v1/completions", json=body | {"max_tokens": 2000, "stream": True}
        )
        status, answer = await stack.post("/v1/completions", body)
        assert (status, "requests under way" in answer["error"]["message"]) == (429, True)
        stream.close()
        await eventually(lambda: not budgets[1].used_bytes)
        assert (await stack.post("/v1/completions", body | {"max_tokens": 1}))[0] == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": SPACES}),
        ("/tokenize", {"messages": [{"role": "user", "content": SPACES}]}),
        ("/v1/completions", {"prompt": ["a", SPACES], "truncate_prompt_tokens": 5}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": SPACES}]}),
        ("/v1/responses", {"input": SPACES, "truncate_prompt_tokens": 5}),
        ("/v2/models/tiny/generate", {"text_input": SPACES}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_too_much_text_is_refused_and_freed_without_the_cycle_collector(
    word_model, path, body
):
    def bodies():
        return sum(type(each) is Body and len(each.data) > MIB for each in gc.get_objects())

    async with ApiStack(word_model) as stack:
        gc.disable()
        try:
            before = bodies()
            status, answer = await stack.post(path, body)
            assert (status, "above the limit of 4,194,304" in str(answer)) == (400, True)
            await eventually(lambda: bodies() == before)
        finally:
            gc.enable()


@pytest.mark.parametrize("fast_path", [True, False])
async def test_text_is_not_tokenised_for_a_client_that_has_left(word_model, budgets, fast_path):
    may_go_on, encode, begun, finished = threading.Event(), Codec.encode, [], []

    def held_up(codec, text, *args, **options):
        begun.append(text[0])
        may_go_on.wait(DEADLINE_S)
        prompt = encode(codec, text, *args, **options)
        finished.append(text[0])
        return prompt

    def body(word):
        return json.dumps({"prompt": f"{word} " * 150_000}).encode()

    async with ApiStack(word_model, fast_path=fast_path) as stack:
        under_way = budgets[1]
        with mock.patch.object(Codec, "encode", held_up):
            _, running = await send(stack, "/tokenize", body("x"))
            await eventually(lambda: begun)
            _, waiting = await send(stack, "/tokenize", body("y"))
            staying = asyncio.create_task(stack.post("/tokenize", body("z")))
            await eventually(lambda: open_requests(stack) == 3)
            running.close()
            waiting.close()
            await eventually(lambda: open_requests(stack) == 2)
            may_go_on.set()
            assert (await staying)[0] == 200
    assert (begun, finished, under_way.used_bytes) == (["x", "z"], ["z"], 0)


def open_requests(stack):
    return len(stack._server.server_state.tasks)


async def test_a_large_answer_is_counted_until_it_is_read_or_given_up_on(word_model, budgets):
    body = {"prompt": "river " * 200_000, "return_token_strs": True}
    async with ApiStack(word_model, api={"client_timeout_s": 1}) as stack:
        status, answer = await stack.post("/tokenize", body)
        assert (status, answer["token_strs"]) == (200, ["river"] * 200_000)
        stack.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        _, writer = await send(stack, "/tokenize", json.dumps(body).encode())
        await eventually(lambda: budgets[1].used_bytes > 2 * MIB)
        await eventually(lambda: not budgets[1].used_bytes)
        writer.transport.abort()
