import json
import random
import sys
from dataclasses import replace

import pytest

from router.text.dialects import PLAIN_JSON, THINK, TOOL_FORMATS
from router.text.replies.calls import Toolset
from router.text.replies.writing import write_calls
from router.text.reply_parser import ReplyParser, ReplyShape
from tests.support.replies import SHAPES, TOOLS, check_any_text, fragments, parse, read, shape_of

HERMES, QWEN_XML, LLAMA3, MISTRAL = map(SHAPES.get, ("hermes", "qwen_xml", "llama3", "mistral"))
PLAIN = ReplyShape(tool_formats=(PLAIN_JSON,), tools=TOOLS)
TRICKY = json.dumps({"text": 'a "}" \\ </tool_call> [TOOL_CALLS] é', "list": [1, {"name": "g"}]})
F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"name": "g", "arguments": {}}'
CALL_F = [("call", "f"), ("arguments", TRICKY)]
CALL_G = [("call", "g"), ("arguments", "{}")]


def content(text):
    return [("content", text)]


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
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
        (PLAIN, f"[{F}, {G}]", CALL_F + CALL_G),
    ],
)
def test_calls_are_found_whole_and_a_character_at_a_time(shape, text, expected):
    assert parse(shape, [text]) == parse(shape, text) == expected


@pytest.mark.parametrize(
    ("shape", "text"),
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
def test_what_only_looks_like_a_call_is_content_unchanged(shape, text):
    assert parse(shape, text) == content(text)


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
    assert parse(QWEN_XML, [text]) == parse(QWEN_XML, text) == expected


def test_text_and_arguments_are_given_out_as_they_come():
    parser, seen = ReplyParser(HERMES), []
    for chunk in ("Hi <", 'tool_call>{"name": "f", ', '"arguments": {"a', '": "b', '"}}'):
        parser.push(chunk, parts := [])
        seen.append([part.text for part in parts])
    assert seen == [["Hi"], [], ["f", '{"a'], ['": "b'], ['"}']]


def test_a_reply_that_may_have_one_call_is_complete_after_it():
    parser = ReplyParser(replace(PLAIN, one_call=True))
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
    assert parse(replace(HERMES, thought=THINK, starts_in_thought=opened), text) == expected


VALUES = {
    "text": "if a < b:\n\tsay(\"é \\ 🦩\", 'x')</p>\n",
    "days": -2,
    "exact": False,
    "note": None,
    "list": [1.5, "a, b]", None],
    "box": {"deep": {"er": [True]}},
}
CALLS = [("f", VALUES), ("g", {}), ("f", {"text": "12", "note": "a longer note"})]


def divided(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 40)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_every_format_reads_what_it_writes(form):
    assert read(SHAPES[form.name], write_calls(form, CALLS)) == CALLS


@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SHAPES)
def test_any_text_parses_alike_however_it_is_divided(name, rounds):
    rng, pieces, with_calls = random.Random(name), fragments(SHAPES[name]), 0
    for _ in range(rounds):
        shape = replace(SHAPES[name], one_call=rng.random() < 0.2)
        shape = rng.choice(
            [shape, replace(shape, thought=None), replace(shape, starts_in_thought=True)]
        )
        text = write_calls(rng.choice(shape.tool_formats), rng.sample(CALLS, rng.randint(1, 2)))
        for _ in range(rng.randint(0, 5)):
            at = rng.choice([0, len(text), rng.randint(0, len(text))])
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 3, 12, 999]) :]
        parts = check_any_text(shape, divided(text, rng), cut=rng.random() < 0.2)
        with_calls += any(kind == "call" for kind, _ in parts)
    assert with_calls > rounds // 10


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (
            "{'text': 'it\\'s', 'exact': True, 'list': (1, 2,),}",
            {"text": "it's", "exact": True, "list": [1, 2]},
        ),
        ('{"text": "a\nb \\d \\ud83e"}', {"text": "a\nb \\d \ufffd"}),
        ('{"text": "say "hi" now" "days": 1}', {"text": 'say "hi" now', "days": 1}),
        ('{text: Cork, "list": [1, 2}', {"text": "Cork", "list": [1, 2]}),
        ('{"days": "2", "text": 3.10, "other": "2"}', {"days": 2, "text": "3.10", "other": "2"}),
        ('{"days": NaN, "note": }', {"days": "NaN", "note": None}),
    ],
)
def test_slips_in_json_give_valid_arguments(written, arguments):
    text = f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>'
    assert read(HERMES, text) == [("f", arguments)]


def test_arguments_are_left_open_only_in_a_reply_that_was_cut():
    text = '<tool_call>{"name": "f", "arguments": {"list": ["a'
    assert parse(HERMES, text, cut=True)[-1] == ("arguments", '{"list": ["a')
    assert read(HERMES, text) == [("f", {"list": ["a"]})]
    text = "<tool_call><function=f><parameter=text>a"
    assert parse(QWEN_XML, text, cut=True)[-1] == ("arguments", '{"text": "a')
    assert read(QWEN_XML, text) == [("f", {"text": "a"})]


DEFINITIONS = {"V": {"type": "string", "enum": ["3.10"]}, "Loop": {"$ref": "#/$defs/Loop"}}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/V"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/V"}]}, "3.10", "3.10"),
        ({"oneOf": [{"$ref": "#/$defs/V"}, {"type": "number"}]}, "3.10", "3.10"),
        ({"oneOf": [{"$ref": "#/$defs/V"}, {"type": "number"}]}, "3.2", 3.2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, '{"a": 1}', '{"a": 1}'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        ({"type": "array"}, "[a, b", "[a, b"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"type": [[]], "enum": 3, "anyOf": 1, "$ref": "#/a/b"}, "1", 1),
    ],
)
def test_a_value_without_quotes_follows_its_schema(schema, written, value):
    root = {"allOf": [{"properties": {"v": schema}}], "$defs": DEFINITIONS}
    text = f"<tool_call>\n<function=pin>\n<parameter=v>\n{written}\n</parameter>\n</function>"
    assert read(shape_of("qwen_xml", tools=Toolset({"pin": root})), text) == [("pin", {"v": value})]


CORK = ("f", {"text": "Cork", "days": 2})
TEXT, DAYS, END = "<parameter=text>\nCork\n", "<parameter=days>\n2\n", "</parameter>\n"
WHOLE = f"<tool_call>\n<function=f>\n{TEXT}{END}{DAYS}{END}</function>\n</tool_call>"


@pytest.mark.parametrize("missing", [END, "</function>", "</tool_call>", "<tool_call>"])
def test_a_call_survives_a_missing_tag(missing):
    text = "Looking.\n\n" + WHOLE.replace(missing, "") * 2
    assert read(QWEN_XML, text) == [("content", "Looking."), CORK, CORK]


@pytest.mark.parametrize("text", ["a </parameter> b", "a <parameter=x> b", "</function> b"])
def test_a_tag_inside_a_value_stays_in_it(text):
    assert read(QWEN_XML, WHOLE.replace("Cork", text)) == [("f", {"text": text, "days": 2})]


def test_a_call_that_ends_an_unclosed_thought_is_a_call():
    thinking = replace(QWEN_XML, starts_in_thought=True)
    assert read(thinking, f"I need it.\n\n{WHOLE}") == [("reasoning", "I need it."), CORK]
    for thought in ("A <tool_call> is next", f"{WHOLE} and so on{'.' * 200}"):
        assert read(thinking, thought) == [("reasoning", thought)]
    draft = "Say <tool_call><function=f><parameter=text>a"
    assert read(thinking, f"{draft}</think>No") == [("reasoning", draft), ("content", "No")]


@pytest.mark.parametrize("name", ["mcp:files/read", "météo du jour", "a.b-c"])
@pytest.mark.parametrize("family", ["qwen_xml", "mistral", "glm", "kimi_k2", "gemma4", "pythonic"])
def test_any_name_that_the_request_offers_can_be_called(family, name):
    shape = shape_of(family, tools=Toolset({name: None}))
    for form in shape.tool_formats:
        assert read(shape, write_calls(form, [(name, {"n": 1})])) == [(name, {"n": 1})]


def test_nested_elements_follow_their_schema():
    stop = {"properties": {"chart": {"type": "string"}, "item": {"type": "integer"}}}
    stops = {"type": "array", "items": {"$ref": "#/$defs/Stop"}}
    root = {"properties": {"stops": stops, "none": stops}, "$defs": {"Stop": stop}}
    shape = shape_of("minimax_m3", tools=Toolset({"f": root}))
    calls = [("f", {"stops": [{"item": 1, "chart": "3.10"}, {}], "none": [], "other": ""})]
    assert read(shape, write_calls(shape.tool_formats[0], calls)) == calls


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Hi.", [("content", "Hi.")]),
        (
            "harmony",
            f"{ANALYSIS} to=functions.g<|channel|>commentary json<|message|>{{}}",
            [("g", {})],
        ),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>",
            [("content", "Wait."), ("g", {})],
        ),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Hi.", [("content", "Hi.")]),
        ("granite", "<think>Hm.</think><response>Hi.</response>", [("content", "Hi.")]),
        (
            "command_r",
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Hi.<|END_RESPONSE|>",
            [("content", "Hi.")],
        ),
    ],
)
def test_other_families_markers_never_reach_the_client(family, text, expected):
    assert read(SHAPES[family], text) == [("reasoning", "Hm."), *expected]


@pytest.mark.parametrize("text", ["g() is a function", "[g](a link)", "[h(a=1)]", "[f(1)]"])
def test_prose_is_not_taken_for_python(text):
    assert read(SHAPES["pythonic"], text) == content(text)


def calls_made(shape, text):
    """A measure of work that does not depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    chunks = [text[at : at + 16] for at in range(0, len(text), 16)]
    sys.setprofile(note)
    try:
        parse(shape, chunks)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "unit",
    [
        "<tool_call>{'a': '",
        '<tool_call>{"a": [',
        '<tool_call>{"name": "f", "arguments": {"a": [[',
        "<tool_call><function=f><parameter=list></parameter> ",
        "<tool_call>    ",
    ],
)
@pytest.mark.parametrize("opened", [False, True])
def test_the_work_grows_in_step_with_the_reply(unit, opened):
    shape = replace(QWEN_XML, starts_in_thought=opened)
    parse(shape, [unit * 2])
    assert calls_made(shape, unit * 160) < 5 * calls_made(shape, unit * 40)


def test_nesting_is_bounded():
    text = '<tool_call>{"name": "f", "arguments": {"list": ' + "[" * 5000
    assert read(HERMES, text)[0][0] == "f"


@pytest.mark.parametrize("value", ['print("a", "b")', 'echo "a", "b" > f', '5" tall', 'say "hi"'])
def test_unescaped_quotes_invent_no_argument(value):
    text = f'<tool_call>{{"name": "f", "arguments": {{"text": "{value}", "n": 1}}}}</tool_call>'
    assert read(HERMES, text) == [("f", {"text": value, "n": 1})]


@pytest.mark.parametrize("header", [" code", " to=python code", " to=browser.search json"])
def test_harmonys_analysis_stays_out_of_the_content_whatever_its_header(header):
    answer = "<|start|>assistant<|channel|>final<|message|>Hi."
    text = f"<|channel|>analysis{header}<|message|>secret<|end|>{answer}"
    assert read(SHAPES["harmony"], text) == [("reasoning", "secret"), ("content", "Hi.")]
