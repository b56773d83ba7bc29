import io
import json

import pytest
import pytest_asyncio

from router.api.app import MAX_BODY_BYTES
from tests.support.stack import Stack
from tests.support.workers import worker_spec

pytestmark = pytest.mark.asyncio(loop_scope="module")
HELLO = [{"role": "user", "content": "good day"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(word_model):
    async with Stack(
        worker_spec(word_model, "prefill"), worker_spec(word_model, "decode")
    ) as stack:
        yield stack


async def refusal(stack, path, data, method="POST"):
    async with stack.http.request(method, path, data=io.BytesIO(data)) as response:
        error = (await response.json())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert len((await stack.greedy([7])).tokens) == 8
    return response.status, error


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages"),
        ({"messages": IMAGE}, "messages"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"max_tokens": 5, "min_tokens": 6}, "min_tokens"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop_token_ids": [512]}, "stop_token_ids"),
        ({"n": 2}, "n"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"logprobs": True}, "logprobs"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
async def test_a_bad_chat_parameter_is_named_before_any_stream(stack, change, param):
    body = json.dumps({"messages": HELLO, "stream": True} | change).encode()
    status, error = await refusal(stack, "/v1/chat/completions", body)
    assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")


@pytest.mark.parametrize("prompt", ["", [], [512], [-1], ["a", "b"], [1, "a"], 5, None])
async def test_a_bad_prompt_is_named(stack, prompt):
    status, error = await refusal(stack, "/v1/completions", json.dumps({"prompt": prompt}).encode())
    assert (status, error["param"]) == (400, "prompt")


@pytest.mark.parametrize(
    ("body", "numbers"),
    [
        ({"prompt": [7] * 4096}, ["4096 tokens", "has 4096"]),
        ({"prompt": "a a a", "max_tokens": 4094}, ["has 3", "4094"]),
        ({"prompt": "a " * 1_000_000}, ["at least"]),
    ],
)
async def test_too_long_a_request_is_told_both_numbers(stack, body, numbers):
    status, error = await refusal(stack, "/v1/completions", json.dumps(body).encode())
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert all(each in error["message"] for each in numbers)


@pytest.mark.parametrize(
    ("method", "path", "data", "status"),
    [
        ("POST", "/v1/completions", b"", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b'{"prompt": "\xff"}', 400),
        ("POST", "/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "x":' + b"[" * 100_000, 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "model": "other"}', 404),
        ("POST", "/v1/completions", b" " * (MAX_BODY_BYTES + 1), 413),
        ("GET", "/v1/completions", b"", 405),
        ("GET", "/v1/nothing", b"", 404),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_malformed_request_gets_an_openai_error(stack, method, path, data, status):
    assert (await refusal(stack, path, data, method))[0] == status
