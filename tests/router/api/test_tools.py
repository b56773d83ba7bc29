"""Tool calls and reasoning, from workers that are told what to say."""

import json

import openai
import pytest
from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer

from protocol.model import load_tokenizer
from protocol.tokens import order_tokens
from router.generation.grammars import Constraint
from router.text.dialects import THINK
from tests.support.api_stack import CLOCK, HELLO, WEATHER, ApiStack
from tests.support.dialect_models import DIALECTS, save_dialect_model
from tests.support.smollm import smollm_folder

pytestmark = pytest.mark.asyncio(loop_scope="module")

TOOLS = [WEATHER, CLOCK]
CITY = '{"city": "Åre 🦩"}'
FIRST, SECOND = f'{{"name": "weather", "arguments": {CITY}}}', '{"name": "clock", "arguments": {}}'
TWO_CALLS = {
    "hermes": f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    "llama3": f"<|python_tag|>{FIRST}; {SECOND}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{FIRST}, {SECOND}]",
}


def calls_of(reply):
    calls = reply.choices[0].message.tool_calls or []
    return [(call.function.name, call.function.arguments) for call in calls]


def history(call_id, arguments):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "system", "content": "Be good. "},
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "sun", "tool_call_id": call_id},
    ]


def last_prompt(stack):
    return stack.tokenizer.decode(order_tokens(stack.orders[-1]).tolist(), False)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_calls_come_whole_and_streamed_and_can_be_sent_back(dialect_models, dialect):
    async with ApiStack(dialect_models[dialect]) as stack:
        with stack.saying(TWO_CALLS[dialect]):
            replies = [await stack.chat(tools=TOOLS), await stack.gathered_chat(tools=TOOLS)]
            single = await stack.chat(tools=TOOLS, parallel_tool_calls=False)
        for reply in replies:
            choice = reply.choices[0]
            assert calls_of(reply) == [("weather", CITY), ("clock", "{}")]
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
            assert len({call.id for call in choice.message.tool_calls}) == 2
        assert calls_of(single) == [("weather", CITY)]
        message = single.choices[0].message
        result = {"role": "tool", "content": "sun", "tool_call_id": message.tool_calls[0].id}
        await stack.chat([*HELLO, message, result], tools=TOOLS, max_tokens=1)
        assert CITY in last_prompt(stack)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_prompt_has_the_ids_that_transformers_gives_it(dialect_models, dialect):
    reference = AutoTokenizer.from_pretrained(dialect_models[dialect])
    unfinished = [*HELLO, {"role": "assistant", "content": "a good "}]
    cases = [
        (HELLO, HELLO, {}, {"add_generation_prompt": True}),
        (
            history("abcdefghi", CITY),
            history("abcdefghi", json.loads(CITY)),
            {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}},
            {"tools": TOOLS, "enable_thinking": False, "add_generation_prompt": True},
        ),
        (unfinished, unfinished, *[{"continue_final_message": True}] * 2),
    ]
    async with ApiStack(dialect_models[dialect]) as stack:
        for sent, given, ours, theirs in cases:
            expected = reference.apply_chat_template(given, return_dict=True, **theirs)["input_ids"]
            await stack.chat(sent, max_tokens=1, extra_body=ours)
            assert order_tokens(stack.orders[-1]).tolist() == expected
            assert (await stack.post("/tokenize", {"messages": sent} | ours))[1][
                "tokens"
            ] == expected
            assert expected[:2] != [1, 1]


async def test_a_streamed_call_has_one_index_and_id_and_its_arguments_in_pieces(dialect_models):
    async with ApiStack(dialect_models["hermes"], step_ms=1) as stack:
        with stack.saying("Let me see.\n" + TWO_CALLS["hermes"]):
            chunks = [c.choices[0] async for c in await stack.chat(tools=TOOLS, stream=True)]
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "Let me see."
    assert [(d.index, d.function.name) for d in deltas if d.id] == [(0, "weather"), (1, "clock")]
    pieces = [delta.function.arguments for delta in deltas if delta.index == 0]
    assert (len(pieces) > 2, "".join(pieces)) == (True, CITY)
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["tool_calls"]


async def test_a_call_cut_short_says_so(hermes):
    with hermes.saying(TWO_CALLS["hermes"]):
        reply = await hermes.chat(tools=TOOLS, max_tokens=40)
    assert reply.choices[0].finish_reason == "length"
    assert calls_of(reply) == [("weather", CITY[:5])]


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
async def test_with_no_tool_to_call_a_call_is_content(hermes, options):
    with hermes.saying(TWO_CALLS["hermes"]):
        message = (await hermes.chat(**options)).choices[0].message
    assert (message.content, message.tool_calls) == (TWO_CALLS["hermes"], None)


async def test_the_older_functions_api_works(hermes):
    earlier = [
        {"role": "assistant", "content": None, "function_call": {"name": "clock", "arguments": ""}},
        {"role": "function", "name": "clock", "content": "noon"},
    ]
    for chat in (hermes.chat, hermes.gathered_chat):
        with hermes.saying(TWO_CALLS["hermes"]):
            choice = (await chat(HELLO + earlier, functions=[WEATHER["function"]])).choices[0]
        call = choice.message.function_call
        assert (choice.finish_reason, call.name, call.arguments) == (
            "function_call",
            "weather",
            CITY,
        )
    assert f"<tool_call>{SECOND}</tool_call>" in last_prompt(hermes)
    assert "<tool_response>noon" in last_prompt(hermes)


async def test_arguments_that_a_model_wrote_wrongly_can_be_sent_back(hermes):
    await hermes.chat(history("1", '{"city": Os'), tools=TOOLS, max_tokens=1)
    assert r'"arguments": "{\"city\": Os"' in last_prompt(hermes)


@pytest.mark.parametrize("opened", [False, True])
async def test_reasoning_is_apart_from_the_answer_and_counted(hermes, opened):
    options = {"extra_body": {"chat_template_kwargs": {"open_thought": opened}}}
    for chat in (hermes.chat, hermes.gathered_chat):
        with hermes.saying("<think>" * (not opened) + " good idea</think>\n\nsun"):
            reply = await chat(**options)
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("good idea", "sun")
        assert message.reasoning == "good idea"
        assert reply.usage.completion_tokens_details.reasoning_tokens == 4 - opened
    await hermes.chat([*HELLO, message, *HELLO], max_tokens=1, reasoning_effort="none")
    assert "<think>good idea</think>sun" in last_prompt(hermes)
    assert last_prompt(hermes).endswith("<think></think>")


async def test_an_engine_without_lark_is_asked_for_the_schema_alone(hermes):
    with pytest.raises(openai.BadRequestError):
        await hermes.chat(tools=TOOLS, tool_choice="required")
    assert hermes.orders[-1].grammar.WhichOneof("kind") == "json_schema"


async def test_a_grammar_lets_a_model_reason_whose_tags_are_not_tokens(dialect_models):
    tokenizer = load_tokenizer(dialect_models["llama3"])
    lark = Constraint("", {"type": "integer"}).grammar_after_thought(THINK, {}, opened=False).lark

    def accepts(text):
        matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=2), lark, log_level=0)
        tokens = tokenizer.encode(text, add_special_tokens=False).ids
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    texts = ["12", "<think>a < b\n</think>\n\n12", "<think>12", "<think></think>a</think>12"]
    assert list(map(accepts, texts)) == [True, True, False, False]


async def test_a_template_without_tools_gets_them_in_the_system_message():
    async with ApiStack(smollm_folder()) as stack:
        with stack.saying(f"<tool_call>{FIRST}</tool_call>"):
            reply = await stack.chat(history("1", CITY), tools=TOOLS)
        system, _, called, result, _ = last_prompt(stack).split("<|im_end|>")
    assert calls_of(reply) == [("weather", CITY)]
    assert all(each in system for each in ("Be good.", json.dumps(WEATHER["function"])))
    assert (FIRST in called, "sun" in result) == (True, True)


async def test_calls_in_an_unknown_format_are_refused_and_not_passed_off_as_text(tmp_path):
    (save_dialect_model(tmp_path, "hermes") / "chat_template.jinja").write_text("{{ tools }}")
    async with ApiStack(tmp_path) as stack:
        with pytest.raises(openai.BadRequestError, match="tool_choice: required"):
            await stack.chat(tools=TOOLS)


@pytest.mark.parametrize(
    ("stop", "arguments", "reason"),
    [("END", '{"city": "Oslo ', "length"), ("</tool_call>", '{"city": "Oslo END"}', "tool_calls")],
)
async def test_a_call_that_a_stop_string_cuts_short_is_not_complete(
    dialect_models, stop, arguments, reason
):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo END"}}</tool_call>'
    async with ApiStack(dialect_models["hermes"]) as stack:
        with stack.saying(call):
            reply = await stack.chat(tools=TOOLS, stop=[stop])
    assert calls_of(reply) == [("weather", arguments)]
    assert reply.choices[0].finish_reason == reason


async def test_tritons_index_refuses_json_that_is_nested_too_deep(word_model):
    async with ApiStack(word_model) as stack:
        status, _ = await stack.post("/v2/repository/index", b'{"a":' + b"[" * 200_000)
    assert status == 400
