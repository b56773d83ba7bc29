"""Log probabilities and grammars over HTTP, split, on `builtin` workers with random weights."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import pytest_asyncio

from protocol.tokens import order_tokens
from tests.support.api_stack import CLOCK, HELLO, WEATHER, ApiStack
from tests.support.dialect_models import save_dialect_model
from tests.support.stack import MODEL
from tests.support.tiny_models import reference_logits, save_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")
CITY_SCHEMA = WEATHER["function"]["parameters"]
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    to: Place
    by_air: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(save_dialect_model(tmp_path_factory.mktemp("tiny"), "hermes"), "qwen3")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(model):
    async with ApiStack(model, "builtin") as stack:
        yield stack


def favouring(stack, bias):
    return {stack.tokenizer.token_to_id(text): value for text, value in bias.items()}


async def test_chat_logprobs_are_transformers_and_spell_the_reply(stack, model):
    options = {"max_tokens": 12, "logprobs": True, "top_logprobs": 3, "extra_body": NO_THOUGHT}
    whole, streamed = await stack.chat(**options), await stack.gathered_chat(**options)
    tokens = order_tokens(stack.orders[-1]).tolist()
    entries = whole.choices[0].logprobs.content
    assert (len(entries), bool(whole.baton["transferred_tokens"])) == (12, True)
    for entry, again in zip(entries, streamed.choices[0].logprobs.content, strict=True):
        best = reference_logits(model, tokens)[-1].log_softmax(-1).topk(3)
        assert [t.logprob for t in entry.top_logprobs] == pytest.approx(best.values, abs=1e-3)
        assert entry.logprob == entry.top_logprobs[0].logprob == pytest.approx(again.logprob, 1e-3)
        tokens.append(best.indices[0].item())
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert spelled == stack.tokenizer.decode(tokens[-12:], False)


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (2, False), (2, True)])
async def test_echo_scores_the_prompt_as_transformers_does(stack, model, max_tokens, stream):
    prompt = "<|im_start|> good day" * 50
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    body |= {"stream": stream, "logit_bias": favouring(stack, {"x": 100})}
    _, answer = await stack.post("/v1/completions", body)
    choices = [each["choices"][0] for each in (answer[:-1] if stream else [answer])]
    scores = {
        key: [v for c in choices for v in c["logprobs"][key]] for key in choices[0]["logprobs"]
    }
    tokens = stack.tokenizer.encode(text := prompt + "x" * max_tokens).ids
    expected = reference_logits(model, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    assert "".join(each["text"] for each in choices) == "".join(scores["tokens"]) == text
    assert scores["token_logprobs"] == pytest.approx([None, *expected.tolist()], abs=1e-3)
    assert scores["text_offset"] == [len("".join(scores["tokens"][:n])) for n in range(len(tokens))]
    tops = zip(scores["tokens"][1:], scores["top_logprobs"][1:], strict=True)
    assert all(token in top for token, top in tops)


@pytest.mark.parametrize(
    "option",
    [
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.3},
        {"min_p": 0.5},
        {"top_k": 2},
        {"top_p": 0.1},
        {"logit_bias": {"40": 8}},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_a_sampling_option_changes_the_reply(stack, option):
    async def reply(extra):
        extra = {"ignore_eos": True} | extra
        return (await stack.complete("a", 30, temperature=1, seed=3, extra_body=extra)).choices

    assert await reply(option) != await reply({}) == await reply({})


async def test_the_clients_parse_helpers_get_their_types(stack):
    options = {"model": MODEL, "extra_body": NO_THOUGHT}
    chat = await stack.client.chat.completions.parse(
        messages=HELLO, response_format=Trip, **options
    )
    response = await stack.client.responses.parse(input="a", text_format=Trip, **options)
    assert isinstance(chat.choices[0].message.parsed, Trip)
    assert isinstance(response.output_parsed, Trip)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"guided_choice": ["a.b (c)", "[d]+"]}, r"a\.b \(c\)|\[d\]\+"),
        ({"structured_outputs": {"json": json.dumps(CITY_SCHEMA)}}, r'\{"city": "(Oslo|Lima)"\}'),
    ],
)
async def test_vllms_ways_to_guide_a_reply(stack, option, pattern):
    assert re.fullmatch(pattern, (await stack.complete("a", 50, extra_body=option)).choices[0].text)


@pytest.mark.parametrize("opened", [False, True])
async def test_a_guided_reply_may_reason_first(stack, opened):
    reply = await stack.chat(
        response_format=AS_CITY,
        temperature=1,
        seed=1,
        logit_bias=favouring(stack, {"<think>": 100, "</think>": 3}),
        extra_body={"chat_template_kwargs": {"open_thought": opened}},
    )
    assert reply.choices[0].message.reasoning_content
    jsonschema.validate(json.loads(reply.choices[0].message.content), CITY_SCHEMA)


async def test_a_named_tool_is_called_with_valid_arguments(stack):
    trip = openai.pydantic_function_tool(Trip)
    choice = {"type": "function", "function": {"name": "Trip"}}
    for chat in (stack.chat, stack.gathered_chat):
        reply = await chat(tools=[CLOCK, trip], tool_choice=choice, extra_body=NO_THOUGHT)
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, reply.choices[0].finish_reason) == ("Trip", "tool_calls")
        Trip.model_validate_json(call.function.arguments)
    assert stack.orders[-1].grammar.WhichOneof("kind") == "lark", "the native format"


async def test_under_auto_a_strict_tools_call_fits_its_schema(stack):
    tools = [openai.pydantic_function_tool(Trip)]
    options = {"tools": tools, "parallel_tool_calls": False, "extra_body": NO_THOUGHT}
    reply = await stack.chat(logit_bias=favouring(stack, {"<tool_call>": 100}), **options)
    (call,) = reply.choices[0].message.tool_calls
    Trip.model_validate_json(call.function.arguments)
    reply = await stack.chat(logit_bias=favouring(stack, {"a": 100}), max_tokens=3, **options)
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == ("aaa", None)


async def test_a_look_ahead_is_skipped_in_a_schema_that_is_not_strict(stack):
    schema = {"type": "string", "pattern": "^(?!0)[0-9]{4}$", "maxLength": 4}
    wanted = {"type": "json_schema", "json_schema": {"name": "code", "schema": schema}}
    reply = await stack.chat(response_format=wanted, extra_body=NO_THOUGHT)
    assert isinstance(json.loads(reply.choices[0].message.content), str)


async def test_required_calls_any_of_the_tools_and_nothing_else(stack):
    # No grammar can enforce this keyword, and a tool that is not strict may have it.
    loose = {"name": "weather", "parameters": CITY_SCHEMA | {"uniqueItems": True}}
    # Nor does it have to forbid other keys.
    del loose["parameters"]["additionalProperties"]
    reply = await stack.chat(
        tools=[{"type": "function", "function": loose}, CLOCK],
        tool_choice="required",
        n=8,
        temperature=1,
        seed=1,
        logit_bias=favouring(stack, {"]": 4, ",": 2}),
        extra_body=NO_THOUGHT,
    )
    assert {(c.finish_reason, c.message.content) for c in reply.choices} == {("tool_calls", None)}
    calls = {
        (f.function.name, f.function.arguments) for c in reply.choices for f in c.message.tool_calls
    }
    cities = {("weather", json.dumps({"city": city})) for city in ("Oslo", "Lima")}
    assert ("clock", "{}") in calls
    assert calls - {("clock", "{}")} <= cities
    assert calls & cities


@pytest.mark.parametrize("first_letter", ["n", "c"])
async def test_with_tools_and_a_schema_a_reply_is_a_call_or_the_answer(stack, first_letter):
    bias = favouring(stack, {first_letter: 100})
    options = {"response_format": AS_CITY, "logit_bias": bias, "extra_body": NO_THOUGHT}
    message = (await stack.chat(tools=[CLOCK], **options)).choices[0].message
    if first_letter == "n":
        assert [call.function.name for call in message.tool_calls] == ["clock"]
    else:
        jsonschema.validate(json.loads(message.content), CITY_SCHEMA)


async def test_a_schema_that_does_not_compile_is_a_400_that_names_its_parameter(stack):
    with pytest.raises(openai.BadRequestError) as refusal:
        await stack.chat(stream=True, extra_body={"guided_json": {"type": "colour"}})
    assert refusal.value.param == "guided_json"
    await stack.wait_until_idle()


async def test_a_response_has_logprobs_when_asked(stack):
    extra = {"logit_bias": favouring(stack, {"x": 100})}
    response = await stack.client.responses.create(
        model=MODEL, input="a", max_output_tokens=3, top_logprobs=2, extra_body=extra
    )
    entries = response.output[0].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [("x", 2)] * 3


@pytest.mark.parametrize(("top_count", "reply_count"), [(3, 1), (0, 2)])
async def test_prompt_logprobs_match_transformers(stack, model, top_count, reply_count):
    asked = {"prompt_logprobs": top_count, "return_token_ids": True, "max_tokens": 2}
    body = asked | {"messages": HELLO, "logprobs": True, "top_logprobs": reply_count}
    _, chat = await stack.post("/v1/chat/completions", body)
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == reply_count
    prompt = chat["prompt_token_ids"]
    _, completion = await stack.post("/v1/completions", asked | {"prompt": prompt})
    assert completion["choices"][0]["logprobs"] is None
    expected = reference_logits(model, prompt).log_softmax(-1)
    for first, *positions in (chat["prompt_logprobs"], completion["choices"][0]["prompt_logprobs"]):
        assert first is None
        for token, entries, row in zip(prompt[1:], positions, expected[:-1], strict=True):
            likeliest = row.topk(top_count).indices.tolist()
            assert set(entries) == set(map(str, [token, *likeliest]))
            assert [entries[str(each)]["rank"] for each in likeliest] == [*range(1, top_count + 1)]
            for each, entry in entries.items():
                assert entry["logprob"] == pytest.approx(row[int(each)].item(), abs=1e-3)


async def test_anthropics_forced_tool_and_output_format_follow_their_schemas(stack):
    body = {"messages": HELLO, "max_tokens": 200, "thinking": {"type": "disabled"}}
    tools = [{"name": name, "input_schema": CITY_SCHEMA} for name in ("tide", "weather")]
    forced = {"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}
    (call,) = (await stack.post("/v1/messages", body | forced))[1]["content"]
    assert call["name"] == "weather"
    jsonschema.validate(call["input"], CITY_SCHEMA)
    guided = {"output_config": {"format": {"type": "json_schema", "schema": CITY_SCHEMA}}}
    (block,) = (await stack.post("/v1/messages", body | guided))[1]["content"]
    jsonschema.validate(json.loads(block["text"]), CITY_SCHEMA)


async def test_a_response_can_force_a_custom_tool_in_a_namespace(stack):
    tools = [{"type": "custom", "name": name} for name in ("chart", "log")]
    response = await stack.client.responses.create(
        model=MODEL,
        input="a",
        tools=[{"type": "namespace", "name": "sea", "description": "Sea data", "tools": tools}],
        tool_choice={"type": "custom", "name": "log"},
        max_output_tokens=60,
        extra_body=NO_THOUGHT,
    )
    (call,) = response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "sea", "log")
