"""What coding agents such as Codex send to /v1/responses. tests/clients runs Codex itself."""

import json
import random

import openai
import pytest

from router.api.responses.custom_input import CustomInput
from tests.support.api_stack import HELLO
from tests.support.stack import MODEL

on_the_stack = pytest.mark.asyncio(loop_scope="module")


def function(name):
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "name": name, "parameters": parameters, "strict": False}


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file", "format": GRAMMAR}
SEA = {
    "type": "namespace",
    "name": "sea",
    "description": "Sea data",
    "tools": [function("swell"), function("tide"), {"type": "custom", "name": "chart"}],
}
TOOLS = [function("tide"), SEA, PATCH, {"type": "web_search", "external_web_access": False}]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def respond(stack, **options):
    return stack.client.responses.create(model=MODEL, **{"input": HELLO} | options)


@on_the_stack
@pytest.mark.parametrize("stream", [False, True])
async def test_hosted_tools_are_left_out_and_named_in_a_header(hermes, stream):
    tools = [*TOOLS, {"type": "image_generation"}, {"type": "web_search"}]
    body = {"input": "a", "tools": tools, "max_output_tokens": 1, "stream": stream}
    async with hermes.http.post("/v1/responses", json=body) as response:
        assert response.headers["x-baton-omitted-tools"] == "web_search, image_generation"
    offered = [json.loads(line) for line in hermes.last_prompt().splitlines() if line[:1] == "{"]
    described = {each["function"]["name"]: each["function"].get("description") for each in offered}
    assert described == {
        "tide": None,
        "sea__swell": "Sea data",
        "sea__tide": None,
        "sea__chart": "",
        "patch": "Edits a file\n\nThe input must follow this lark grammar:\nstart: /.+/",
    }
    async with hermes.http.post("/v1/responses", json=body | {"tools": [SEA]}) as response:
        assert (response.status, "x-baton-omitted-tools" in response.headers) == (200, False)


@on_the_stack
async def test_calls_come_back_as_the_client_named_them_and_can_be_sent_back(hermes):
    calls = [call("tide"), call("sea__tide"), call("sea__chart", input='a "b"\n')]
    with hermes.saying("".join([*calls, call("swell")])):
        output = (await respond(hermes, tools=TOOLS)).output
        assert [(item.type, item.namespace, item.name) for item in output] == [
            ("function_call", None, "tide"),
            ("function_call", "sea", "tide"),
            ("custom_tool_call", "sea", "chart"),
            ("function_call", "sea", "swell"),
        ]
        assert output[2].input == 'a "b"\n'
        result = {"type": "custom_tool_call_output", "call_id": output[2].call_id, "output": "ok"}
        note = {"role": "developer", "content": "Use metres."}
        await respond(hermes, tools=TOOLS, input=[*HELLO, *output, result, note, *HELLO])
    for expected in ("".join(calls), "<tool_response>ok</tool_response>", "Use metres."):
        assert expected in hermes.last_prompt()


@on_the_stack
async def test_a_custom_tools_input_is_streamed_as_plain_text(hermes):
    text = "*** Begin\n+é 😀 \\ \n*** End"
    with hermes.saying(call("patch", input=text)):
        async with hermes.client.responses.stream(model=MODEL, input="a", tools=TOOLS) as stream:
            events = [event async for event in stream]
    prefix = "response.custom_tool_call_input"
    assert "".join(e.delta for e in events if e.type == f"{prefix}.delta") == text
    assert [e.input for e in events if e.type == f"{prefix}.done"] == [text]
    assert [item.input for item in events[-1].response.output] == [text]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'a\n"é" 😀 \\', "more": "b"}), 'a\n"é" 😀 \\'),
        ('{ "input" : "a\nb"}', "a\nb"),
        (r'{"input": "\d \ud800 and then more \."}', r"\d \ud800 and then more \."),
        ('{"input": "cut of', "cut of"),
        ('{"why": 1, "input": "a"}', "a"),
        ('{"patch": "a"}', '{"patch": "a"}'),
    ],
)
def test_a_custom_input_is_the_same_however_it_is_divided(arguments, text):
    rng = random.Random(arguments)
    for _ in range(20):
        reader, got, at = CustomInput(), "", 0
        while at < len(arguments):
            got += reader.push(arguments[at : (at := at + rng.choice([1, 1, 3, 50]))])
        assert got + reader.flush() == text


@on_the_stack
async def test_allowed_tools_may_name_a_namespace(hermes):
    allowed = [{"type": "namespace", "name": "sea"}, {"type": "web_search"}]
    body = {
        "input": "a",
        "tools": TOOLS,
        "tool_choice": {"type": "allowed_tools", "tools": allowed},
    }
    for name, kind in (("sea__tide", "function_call"), ("tide", "message")):
        with hermes.saying(call(name)):
            _, response = await hermes.post("/v1/responses", body)
        assert [item["type"] for item in response["output"]] == [kind]


@on_the_stack
async def test_tools_may_come_as_an_item(hermes):
    item = {"type": "additional_tools", "role": "developer", "tools": [SEA]}
    with hermes.saying(call("sea__swell")):
        (made,) = (await respond(hermes, input=[item, *HELLO])).output
    assert (made.namespace, made.name) == ("sea", "swell")


def turns(count):
    """Each has 300 tokens of the word model, whose context has 4,096."""
    return [
        {"role": role, "content": f"w{100 + at} " + "book " * 148}
        for at in range(count)
        for role in ("user", "assistant")
    ]


@on_the_stack
async def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(words):
    options = {"instructions": "river", "max_output_tokens": 2}
    note = {"role": "developer", "content": "earth"}
    await respond(words, input=[*turns(13), *HELLO], truncation="auto", **options)
    assert "w100" in words.last_prompt()
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await respond(words, input=[*turns(20), *HELLO], **options)
    starts = []
    for count in (20, 21):
        given = [*HELLO, note, *turns(count), *HELLO]
        response = await respond(words, input=given, truncation="auto", **options)
        prompt = words.last_prompt().split()
        assert (response.truncation, prompt[-3:]) == ("auto", ["good", "day", "assistant:"])
        assert ({"river", "earth"} <= set(prompt), "w100" in prompt) == (True, False)
        assert len(prompt) > 4096 * 0.7
        starts.append(prompt[:100])
    assert starts[0] == starts[1], "the next turn is to find its prefix in the cache"


@on_the_stack
async def test_truncating_a_run_of_calls_keeps_the_task_and_room_for_a_reply(hermes):
    items = [{"role": "user", "content": "the task"}]
    for at in range(10):
        items.append({"type": "function_call", "call_id": "1", "name": f"t{at}", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": "1", "output": f"{at}" * 900})
    with hermes.saying("done"):
        response = await respond(hermes, input=items, truncation="auto")
    prompt = hermes.last_prompt()
    assert ("the task" in prompt, "9" * 900 in prompt, "000" in prompt) == (True, True, False)
    assert prompt.count("<tool_call>") == prompt.count("<tool_response>")
    assert response.usage.input_tokens <= 4096 * 7 / 8


@on_the_stack
async def test_a_last_turn_that_is_too_long_is_refused_even_with_truncation(words):
    given = [*turns(1), {"role": "user", "content": "a " * 5000}]
    with pytest.raises(openai.BadRequestError) as refusal:
        await respond(words, input=given, truncation="auto")
    assert refusal.value.code == "context_length_exceeded"
