"""Valid bodies with random values put in at random places. None may be our fault."""

import copy
import random

import pytest

from router.api.anthropic.body import MessagesBody
from router.api.openai.bodies import ChatBody, CompletionBody
from router.api.openai.tokenize import TokenizeBody
from router.api.responses.body import ResponsesBody
from tests.support.api_stack import CLOCK, HELLO, WEATHER

pytestmark = pytest.mark.asyncio(loop_scope="module")

CALL = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "noon", "tool_call_id": "1"},
]
ITEMS = [
    *HELLO,
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
    {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "noon"},
    {"type": "custom_tool_call", "call_id": "2", "name": "a", "namespace": "b", "input": "c"},
]
TURNS = [
    *HELLO,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "noon"}]},
]
NAMESPACE = {"type": "namespace", "name": "b", "tools": [{"type": "custom", "name": "a"}]}
FLAT_TOOL = {"type": "function", **WEATHER["function"]}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
TRITON_FIELDS = ["stop_words", "bad_words", "end_id", "beam_width", "sampling_parameters"]
ROUTES = {
    "/v1/chat/completions": (
        {"messages": MESSAGES, "tools": [WEATHER, CLOCK], "tool_choice": ALLOWED, "max_tokens": 2},
        ChatBody.__struct_fields__,
    ),
    "/v1/completions": (
        {"prompt": ["a", [7]], "max_tokens": 2, "stream": True, "echo": True},
        CompletionBody.__struct_fields__,
    ),
    "/v1/responses": (
        {
            "input": ITEMS,
            "tools": [FLAT_TOOL, NAMESPACE],
            "max_output_tokens": 2,
            "truncation": "auto",
            "stream": True,
        },
        ResponsesBody.__struct_fields__,
    ),
    "/v1/messages": (
        {"messages": TURNS, "tools": [{"name": "a", "input_schema": {}}], "max_tokens": 2},
        MessagesBody.__struct_fields__,
    ),
    "/v2/models/tiny/generate": (
        {"text_input": "a", "parameters": {"max_tokens": 2}},
        [*TRITON_FIELDS, *CompletionBody.__struct_fields__],
    ),
    "/tokenize": ({"messages": MESSAGES, "tools": [WEATHER]}, TokenizeBody.__struct_fields__),
    "/detokenize": ({"tokens": [1, 300]}, ["model"]),
}
VALUES = [None, True, False, 0, 1, 2, -1, 511, 0.5, 1e308, 1 << 31, 1 << 70, -(1 << 70)]
VALUES += ["", "a", "nan", "\0\n", "\ud800", "<|im_end|>", "{", "[]", "required", "function"]
VALUES += [[], [[]], [None], [0], [""], [{}], {}, {"": {}}, {"1": 1}, {"$ref": "#"}, [CLOCK]]
VALUES += [CLOCK, FLAT_TOOL, {"name": "clock"}, {"type": "allowed_tools", "tools": [1]}]
VALUES += [{"type": "json_schema", "json_schema": {}}, {"format": {"type": "json_schema"}}]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("path", ROUTES)
async def test_no_body_gets_a_500_or_harms_a_worker(hermes, path):
    rng, statuses = random.Random(path), []
    valid, fields = ROUTES[path]
    with hermes.saying("good day"):
        for _ in range(400):
            body = copy.deepcopy(valid)
            for _ in range(rng.randint(1, 2)):
                holder, key = rng.choice(
                    [rng.choice(list(places(body))), (body, rng.choice(fields))]
                )
                holder[key] = copy.deepcopy(rng.choice(VALUES))
            status, answer = await hermes.post(path, body)
            assert status in (200, 400, 404), (body, answer)
            assert "internal error" not in str(answer), body
            statuses.append(status)
    assert min(statuses.count(200), statuses.count(400)) >= 10
    await hermes.wait_until_idle()
