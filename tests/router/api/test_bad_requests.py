import io
import json
import random

import pytest

from protocol.errors import RequestError
from router.text.bounded_json import (
    MAX_BODY_BYTES,
    MAX_DEPTH,
    MAX_STRINGS_AND_CONTAINERS,
    MAX_VALUES,
    JsonGauge,
)
from tests.support.api_stack import CLOCK, HELLO, WEATHER, ApiStack
from tests.support.word_model import save_weightless_model

pytestmark = pytest.mark.asyncio(loop_scope="module")
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.fixture
def stack(words):
    return words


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
        ({"messages": [{"role": "k" * 5000}]}, "messages"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"max_tokens": 5, "min_tokens": 6}, "min_tokens"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop_token_ids": [512]}, "stop_token_ids"),
        ({"n": 129}, "n"),
        ({"n": 2, "best_of": 3}, "best_of"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"guided_json": {"description": "x" * 600_000}}, "guided_json"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        # The sim engine has none of the rest.
        ({"tools": [WEATHER], "tool_choice": "required"}, "tool_choice"),
        ({"guided_choice": ["a"]}, "guided_choice"),
        ({"min_p": 0.1}, "min_p"),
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
    assert len(error["message"]) < 1100


@pytest.mark.parametrize("prompt", ["", [], [512], [-1], ["a"] * 513, [[7], []], [1, "a"], 5, None])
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
    assert error["message"].startswith("This model's maximum context length is 4096 tokens")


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
        ("POST", "/v1/completions", b'{"prompt": [' + b"1," * (MAX_VALUES + 1) + b"1]}", 413),
        ("POST", "/v1/completions", b'{"x": [' + b"[]," * MAX_STRINGS_AND_CONTAINERS + b"1]}", 413),
        ("GET", "/v1/completions", b"", 405),
        ("GET", "/v1/nothing", b"", 404),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_malformed_request_gets_an_openai_error(stack, method, path, data, status):
    found, error = await refusal(stack, path, data, method)
    assert found == status
    assert (error["code"] == "request_too_large") == (status == 413)


async def test_what_is_inside_strings_counts_toward_no_limit_however_the_body_is_cut():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('[{"\\', k=400))
        nested = text
        for _ in range(MAX_DEPTH):
            nested = [text[:3], nested]
        fits, too_deep = (json.dumps(each).encode() for each in (nested, [nested]))
        size = rng.randint(1, 300)
        feed_in_chunks(fits, size)
        with pytest.raises(RequestError, match="nested more than 128"):
            feed_in_chunks(too_deep, size)


def feed_in_chunks(data, size):
    gauge = JsonGauge()
    for start in range(0, len(data), size):
        gauge.feed(data[start : start + size])


async def test_a_text_with_a_token_that_the_model_lacks_is_refused(tmp_path):
    async with ApiStack(save_weightless_model(tmp_path, vocab_size=400)) as stack:
        status, answer = await stack.post("/v1/completions", {"prompt": "a w400"})
    assert (status, answer["error"]["param"]) == (400, "prompt")
    assert not stack.orders
