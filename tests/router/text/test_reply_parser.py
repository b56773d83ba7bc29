import json
import random

import pytest

from router.text.chat_template import ChatTemplate
from router.text.dialects import (
    HERMES,
    LLAMA3,
    MISTRAL,
    PLAIN_JSON,
    QWEN_XML,
    ThoughtTags,
    find_thought_tags,
    find_tool_format,
)
from router.text.reply_parser import ReplyParser, ReplyShape

THINK = ThoughtTags("<think>", "</think>")
TRICKY = json.dumps({"text": 'a "}" \\ </tool_call> [TOOL_CALLS] é', "list": [1, {"name": "g"}]})
F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"name": "g", "arguments": {}}'
F_SCHEMA = {"properties": {"text": {"type": "string"}, "code": {"anyOf": [{"type": "string"}, {}]}}}
CALL_F = [("call", "f"), ("arguments", TRICKY)]
CALL_G = [("call", "g"), ("arguments", "{}")]


def shape_of(tool_format, **fields):
    return ReplyShape(tool_format=tool_format, tools={"f": F_SCHEMA, "g": None}, **fields)


def parse(shape, chunks):
    parser, parts = ReplyParser(shape), []
    for chunk in chunks:
        parser.push(chunk, parts)
    parser.push("", parts, last=True)
    return [(part.kind, part.text) for part in parts]


def content(text):
    return [("content", text)]


@pytest.mark.parametrize(
    ("tool_format", "text", "expected"),
    [
        (
            HERMES,
            f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
            CALL_F + CALL_G,
        ),
        (
            HERMES,
            f"See.\n\n<tool_call>{G}</tool_call> Done",
            content("See.") + CALL_G + content("Done"),
        ),
        (HERMES, f"<tool_call>[{F}, {G}]</tool_call>", CALL_F + CALL_G),
        (HERMES, f'<tool_call>{{"arguments": {TRICKY}, "name": "f"}}</tool_call>', CALL_F),
        (HERMES, f'<tool_call>{{"name": "f", "arguments": {json.dumps(TRICKY)}}}', CALL_F),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', CALL_G),
        (HERMES, '<tool_call>{"name": "g", "arguments": {}</tool_call>', CALL_G),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"a',
            [("call", "f"), ("arguments", '{"a')],
        ),
        (LLAMA3, f'{{"name": "f", "parameters": {TRICKY}}}', CALL_F),
        (
            LLAMA3,
            f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {TRICKY}}}',
            CALL_F,
        ),
        (LLAMA3, f" {F}; {G}", CALL_F + CALL_G),
        (MISTRAL, f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', CALL_F + CALL_G),
        (
            MISTRAL,
            f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}",
            CALL_F + CALL_G,
        ),
        (PLAIN_JSON, f"[{F}, {G}]", CALL_F + CALL_G),
    ],
)
def test_calls_are_found_whole_and_a_character_at_a_time(tool_format, text, expected):
    assert parse(shape_of(tool_format), [text]) == parse(shape_of(tool_format), text) == expected


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (HERMES, " a < b <tool \n"),
        (HERMES, "Use the <tool_call> tag, or <tool_call>{broken"),
        (HERMES, F),
        (LLAMA3, '{"name": "Ada", "parameters": {}}'),
        (LLAMA3, '{"name": "f"}'),
        (LLAMA3, "[1, 2] are numbers"),
        (MISTRAL, "[TOOL] or [TOOL_CALLS] none"),
    ],
)
def test_what_only_looks_like_a_call_is_content_unchanged(tool_format, text):
    assert parse(shape_of(tool_format), text) == content(text)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", '  if a < b:\n\tsay("é")\n', '  if a < b:\n\tsay("é")\n'),
        ("text", "12", "12"),
        ("text", "", ""),
        ("code", "007", "007"),
        ("code", "12", "12"),
        ("code", "None", None),
        ("n", "12", 12),
        ("n", "True", True),
        ("n", '{"a": [1.5]}', {"a": [1.5]}),
        ("n", "twelve", "twelve"),
    ],
)
def test_tagged_arguments_become_json_of_the_types_that_their_schema_gives(key, written, value):
    call = "<tool_call>\n<function={}>\n{}</function>\n</tool_call>\n"
    parameters = f"<parameter={key}>\n{written}\n</parameter>\n<parameter=last>1</parameter>\n"
    text = "So:\n" + call.format("f", parameters) + call.format("g", "")
    arguments = json.dumps({key: value, "last": 1}, ensure_ascii=False)
    expected = [*content("So:"), ("call", "f"), ("arguments", arguments), *CALL_G]
    assert parse(shape_of(QWEN_XML), [text]) == parse(shape_of(QWEN_XML), text) == expected


def test_text_and_arguments_are_given_out_as_they_come():
    parser, seen = ReplyParser(shape_of(HERMES)), []
    for chunk in ("Hi <", 'tool_call>{"name": "f", ', '"arguments": {"a', '": 1', "}}"):
        parser.push(chunk, parts := [])
        seen.append([part.text for part in parts])
    assert seen == [["Hi"], [], ["f", '{"a'], ['": 1'], ["}"]]


def test_a_reply_that_may_have_one_call_is_complete_after_it():
    parser = ReplyParser(shape_of(PLAIN_JSON, one_call=True))
    parser.push(f"[{G}, {F}", parts := [])
    assert parser.complete
    assert [(part.kind, part.text) for part in parts] == CALL_G


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nhm\n</think>\n\nYes", False, [("reasoning", "hm"), ("content", "Yes")]),
        ("hm </think>Yes", True, [("reasoning", "hm"), ("content", "Yes")]),
        ("<think>cut sho", False, [("reasoning", "cut sho")]),
        ("<think>\n\n</think>\n\nYes", False, content("Yes")),
        (" Yes <think>", False, content(" Yes <think>")),
        (
            f"<think><tool_call>{G}</think><tool_call>{G}",
            False,
            [("reasoning", f"<tool_call>{G}"), *CALL_G],
        ),
    ],
)
def test_reasoning_is_split_from_the_answer(text, opened, expected):
    assert parse(shape_of(HERMES, thought=THINK, starts_in_thought=opened), text) == expected


@pytest.mark.parametrize("tool_format", [HERMES, QWEN_XML, LLAMA3, MISTRAL, PLAIN_JSON, None])
def test_any_text_parses_alike_however_it_is_divided(tool_format):
    rng = random.Random(0)
    pieces = [F, G, G[:-1], G[:13], '"name"', '"arguments"', '"f"', '"\\ud800"', "f", "x"]
    pieces += [*'{}[]",:;\\< \n', "<think>", "</think>", *(tool_format or HERMES).markers * 3]
    pieces += ["<function=f>", "<parameter=text>", "<parameter=n>", "</parameter>", "</function>"]
    with_calls = 0
    for _ in range(1500):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        shape = shape_of(tool_format, thought=THINK, one_call=rng.random() < 0.2)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 40)))
        whole = parse(shape, [text])
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert parse(shape, chunks) == whole, text
        kinds = [kind for kind, _ in whole]
        # Each call has its arguments next, and no arguments lack a call.
        assert [k == "call" for k in kinds] == [k == "arguments" for k in [*kinds, ""][1:]], text
        if "call" not in kinds and "<think>" not in text:
            assert "".join(each for _, each in whole) == text
        with_calls += "call" in kinds
    assert tool_format is None or with_calls > 20


def test_the_dialect_is_read_from_the_template(dialect_models, tmp_path):
    templates = {name: ChatTemplate(folder) for name, folder in dialect_models.items()}
    assert [find_tool_format(each, "auto") for each in templates.values()] == [
        HERMES,
        LLAMA3,
        MISTRAL,
    ]
    assert [find_thought_tags(each, "auto") for each in templates.values()] == [THINK, None, None]
    assert find_thought_tags(templates["hermes"], "none") is None
    (tmp_path / "chat_template.jinja").write_text("{{ tools }} <tool_call><function=name>")
    assert find_tool_format(ChatTemplate(tmp_path), "auto") is QWEN_XML
    (tmp_path / "chat_template.jinja").write_text("{{ tools }} <tool_call><arg_key>")
    assert find_tool_format(ChatTemplate(tmp_path), "auto") is None
    assert find_tool_format(ChatTemplate(tmp_path), "mistral") is MISTRAL
    (tmp_path / "chat_template.jinja").write_text("No tools: {{ messages[0].tools }}")
    assert not ChatTemplate(tmp_path).takes_tools
