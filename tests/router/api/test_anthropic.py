"""Anthropic's Messages API over plain HTTP. tests/clients runs Anthropic's own SDK."""

import json

import pytest

from tests.support.api_stack import HELLO, WEATHER, ApiStack, bearer, key_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

PATH = "/v1/messages"
FUNCTION = WEATHER["function"]
TOOL = {
    "name": "weather",
    "description": FUNCTION["description"],
    "input_schema": FUNCTION["parameters"],
}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


def text(words, **more):
    return {"type": "text", "text": words, **more}


def request(**fields):
    return {"messages": HELLO, "max_tokens": 300, "temperature": 0} | fields


async def ask(stack, **fields):
    status, reply = await stack.post(PATH, request(**fields))
    assert status == 200, reply
    return gathered(reply) if fields.get("stream") else reply


def gathered(events):
    """The message that a stream adds up to. Its events must come in Anthropic's order."""
    first, *middle, last, stop = events
    assert [each["type"] for each in (first, last, stop)] == [
        f"message_{name}" for name in ("start", "delta", "stop")
    ]
    blocks, block = [], None
    for event in middle:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            ((field, more),) = ((k, v) for k, v in event["delta"].items() if k != "type")
            block[field] = block.get(field, "") + more
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks.append(block)
            block = None
    assert block is None
    return first["message"] | last["delta"] | {"content": blocks, "usage": last["usage"]}


@whole_and_streamed
async def test_a_message_is_the_chat_reply_to_the_same_conversation(words, stream):
    chat = await words.chat([{"role": "system", "content": "a book"}, *HELLO], max_tokens=5)
    split = [{"role": "user", "content": "good"}, {"role": "user", "content": [text("day")]}]
    system = [text("a"), text("book", cache_control={"type": "ephemeral"})]
    for fields in ({"system": "a book"}, {"system": system, "messages": split}):
        message = await ask(words, max_tokens=5, stream=stream, **fields)
        assert message["content"] == [text(chat.choices[0].message.content)]
        assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("max_tokens", 5)
        assert message["usage"]["input_tokens"] == chat.usage.prompt_tokens


@whole_and_streamed
async def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(hermes, stream):
    with hermes.saying(f"<think>hm</think>Wait.{CALL}{CALL}"):
        message = await ask(hermes, tools=[TOOL], stream=stream)
        thought, said, *calls = message["content"]
        assert (thought["thinking"], said) == ("hm", text("Wait."))
        assert [(c["name"], c["input"]) for c in calls] == [("weather", {"city": "Oslo"})] * 2
        assert (message["stop_reason"], len({call["id"] for call in calls})) == ("tool_use", 2)
        assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 4}
        found = {"type": "tool_reference", "tool_name": "weather"}
        results = [
            {"type": "tool_result", "tool_use_id": calls[0]["id"], "content": [text("sun"), found]},
            {"type": "tool_result", "tool_use_id": "2", "content": "no city", "is_error": True},
            text("Go on."),
        ]
        turns = [{"role": "assistant", "content": message["content"]}]
        turns.append({"role": "user", "content": results})
        await ask(hermes, tools=[TOOL], messages=[*HELLO, *turns])
        ours = hermes.last_prompt()
        first = (await hermes.chat(tools=[WEATHER])).choices[0].message
        replies = [{"role": "tool", "content": each} for each in ("sun\nweather", "Error: no city")]
        await hermes.chat(
            [*HELLO, first, *replies, {"role": "user", "content": "Go on."}], tools=[WEATHER]
        )
    assert ours == hermes.last_prompt()


@whole_and_streamed
async def test_thinking_that_is_not_displayed_still_reaches_the_next_turn(hermes, stream):
    with hermes.saying("<think>a river</think>Yes."):
        thinking = {"type": "adaptive", "display": "omitted"}
        content = (await ask(hermes, thinking=thinking, stream=stream))["content"]
        assert (content[0]["thinking"], content[1]) == ("", text("Yes."))
        await ask(hermes, messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO])
    assert "<think>a river</think>Yes." in hermes.last_prompt()


@pytest.mark.parametrize("kind", ["enabled", "adaptive", "between_tools", "disabled"])
async def test_thinking_is_switched_in_the_template(hermes, kind):
    thinking = {"type": kind, "budget_tokens": 1024}
    await ask(hermes, max_tokens=1, thinking=thinking, output_config={"effort": "high"})
    assert hermes.last_prompt().endswith("<think></think>") == (kind == "disabled")


@whole_and_streamed
@pytest.mark.parametrize(
    ("said", "content", "reason", "sequence"),
    [
        ("one, two; three", "one, two", "stop_sequence", "; th"),
        ("one; t", "one; t", "end_turn", None),
        ("", "", "end_turn", None),
    ],
)
async def test_the_stop_sequence_is_named(hermes, stream, said, content, reason, sequence):
    with hermes.saying(said):
        message = await ask(hermes, stop_sequences=["three", "; th"], stream=stream)
    assert message["content"] == [text(content)]
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


async def test_a_last_assistant_turn_is_continued(hermes):
    with hermes.saying(" river"):
        message = await ask(hermes, messages=[*HELLO, {"role": "assistant", "content": "It is a"}])
        assert hermes.last_prompt().endswith("<|im_start|>assistant\nIt is a")
        assert message["content"] == [text(" river")]
        await ask(hermes, messages=[*HELLO, {"role": "assistant", "content": ""}])
    assert hermes.last_prompt().endswith("good day<|im_end|>\n<|im_start|>assistant\n")


async def test_a_system_turn_may_last_only_until_the_next_user_turn(words):
    note = {"role": "system", "content": "river", "clear_at": "next_user_message"}
    for later, is_shown in (([], True), ([{"role": "assistant", "content": "a"}, *HELLO], False)):
        await ask(words, messages=[*HELLO, note, *later], max_tokens=1)
        assert ("river" in words.last_prompt()) == is_shown


async def test_a_thread_is_refused_with_the_code_on_which_the_sdk_does_without(words):
    status, answer = await words.post(PATH, request(thread={"type": "create"}))
    assert (status, answer["error"]["details"]["error_code"]) == (400, "thread_unsupported_request")


async def test_a_call_that_was_cut_off_keeps_its_text(hermes):
    cut = CALL[: CALL.index("slo")]
    with hermes.saying(CALL):
        message = await ask(hermes, tools=[TOOL], max_tokens=len(hermes.tokenizer.encode(cut)))
    assert message["content"][0]["input"] == {"invalid_json": '{"city": "O'}
    assert message["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    ("choice", "types"),
    [
        ({"type": "none"}, ["text"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["tool_use"]),
    ],
)
async def test_tool_choice_limits_the_calls(hermes, choice, types):
    with hermes.saying(CALL * 2):
        message = await ask(hermes, tools=[TOOL], tool_choice=choice)
    assert [block["type"] for block in message["content"]] == types


@whole_and_streamed
async def test_the_billing_line_does_not_defeat_the_prefix_cache(words, stream):
    line, rules = "x-anthropic-billing-header: cc_version=2; cch={};", "a good book " * 30
    salt = {"cache_salt": f"billing {stream}", "max_tokens": 2, "stream": stream}
    first = await ask(words, system=[text(line.format("a b")), text(rules)], **salt)
    second = await ask(words, system=f"{line.format('c')}\n{rules}", **salt)
    counts = [
        (each["usage"]["input_tokens"], each["usage"]["cache_read_input_tokens"])
        for each in (first, second)
    ]
    # The prompt has 95 tokens, of which five whole blocks can be cached.
    assert counts == [(95, 0), (15, 80)]


@whole_and_streamed
async def test_what_agents_add_is_accepted_and_vendor_tools_are_named(hermes, stream):
    body = request(
        messages=[*HELLO, {"role": "system", "content": "Be brief."}, *HELLO],
        tools=[SEARCH, TOOL | {"cache_control": {"type": "ephemeral"}}],
        metadata={"user_id": "1"},
        context_management={"edits": []},
        max_tokens=1,
        stream=stream,
    )
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "a-2025-01-01,b-2025-01-01"}
    async with hermes.http.post(f"{PATH}?beta=true", json=body, headers=headers) as response:
        assert response.headers["x-baton-omitted-tools"] == SEARCH["type"]
    prompt = hermes.last_prompt()
    assert ("weather" in prompt, "Be brief." in prompt) == (True, True)
    assert ("web_search" in prompt, "ephemeral" in prompt) == (False, False)


@whole_and_streamed
async def test_max_tokens_of_0_only_fills_the_cache(words, stream):
    fields = {"system": "a book " * 20, "cache_salt": f"warm {stream}"}
    message = await ask(words, max_tokens=0, stream=stream, **fields)
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")
    assert (await ask(words, max_tokens=1, **fields))["usage"]["cache_read_input_tokens"] == 32


async def test_count_tokens_counts_the_prompt_that_would_be_sent(hermes):
    fields = {"system": "a book", "tools": [TOOL], "thinking": {"type": "disabled"}}
    counted = await hermes.post(f"{PATH}/count_tokens", {"messages": HELLO} | fields)
    await ask(hermes, max_tokens=1, **fields)
    assert counted == (200, {"input_tokens": hermes.orders[-1].prompt_tokens})


async def test_a_reply_may_fill_the_context_if_max_tokens_does_not_fit(words):
    message = await ask(words, system="a " * 4080, max_tokens=32_000)
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["output_tokens"] == 4096 - words.orders[-1].prompt_tokens


def turn(role, **block):
    return {"messages": [*HELLO, {"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens: "),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (turn("user", type="image"), "messages[1].content[0] is a block of type 'image'"),
        (turn("user", type="text"), "messages[1].content[0] lacks the field text"),
        (turn("user", type="tool_result"), "lacks the field tool_use_id"),
        (
            turn("user", type="tool_result", tool_use_id="1", content=[{"type": "image"}]),
            "messages[1].content[0].content[0]",
        ),
        (turn("assistant", type="tool_use", name="a"), "messages ends with a tool_use"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"system": "a " * 5000}, "messages: prompt is too long"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences: "),
        ({"tools": [{"name": "a"}]}, "tools[0] lacks the field input_schema"),
        ({"tools": [TOOL, TOOL]}, "tools: "),
        ({"tools": [{"type": "a\n"}]}, "tools[0].type"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "a"}}, "tool_choice "),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, SEARCH["type"]),
        (
            {"tools": [TOOL, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            SEARCH["type"],
        ),
        # The sim engine has no guided decoding.
        ({"tools": [TOOL], "tool_choice": {"type": "any"}}, "tool_choice: the sim engine"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
            "output_config.format: the sim engine does not support output_config.format",
        ),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers "),
    ],
)
async def test_a_refusal_has_anthropics_shape_and_names_the_field(words, fields, named):
    status, answer = await words.post(PATH, request(**fields))
    assert (status, answer["type"]) == (400, "error")
    assert answer["error"]["type"] == "invalid_request_error"
    assert named in answer["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "kind"),
    [
        (PATH, request(model="other"), 404, "not_found_error"),
        (f"{PATH}/count_tokens", request(model="other"), 404, "not_found_error"),
        (f"{PATH}/batches", {}, 404, "not_found_error"),
        (PATH, b"{", 400, "invalid_request_error"),
        (PATH, request(metadata=[[]] * 250_001), 413, "request_too_large"),
    ],
)
async def test_other_errors_have_anthropics_types(words, path, body, status, kind):
    got, answer = await words.post(path, body)
    assert (got, answer["type"], answer["error"]["type"]) == (status, "error", kind)


async def test_either_header_may_hold_the_key(word_model):
    own, wrong = {"x-api-key": key_of("a")}, {"x-api-key": "wrong"}
    async with ApiStack(word_model, tenants={"a": {}, "b": {}}) as stack:
        for headers in (own, bearer("a"), own | bearer("nobody"), wrong | bearer("a")):
            assert (await stack.post(PATH, request(max_tokens=1), headers))[0] == 200
        assert [order.tenant for order in stack.orders] == ["a"] * 4
        for path in (PATH, f"{PATH}/count_tokens"):
            for headers in ({}, wrong, {"x-api-key": ""}):
                status, answer = await stack.post(path, request(), headers)
                assert (status, answer["error"]["type"]) == (401, "authentication_error")


async def test_a_stream_that_fails_ends_in_an_error_event(word_model):
    async with ApiStack(word_model, step_ms=5, resume_wait_s=0.05) as stack:
        response = await stack.http.post(PATH, json=request(max_tokens=4000, stream=True))
        for worker in stack.workers:
            await worker.close()
        events = (await response.text()).strip().split("\n\n")
    name, data = events[-1].split("\n")
    assert name == "event: error"
    assert json.loads(data.removeprefix("data: "))["error"]["type"] == "overloaded_error"
    assert not any("message_stop" in each for each in events)
