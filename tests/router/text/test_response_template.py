import random
from dataclasses import replace

import pytest

from router.settings import ApiSettings
from router.text.replies.response_template import ResponseTemplate
from router.text.reply_parser import ReplyParser, ReplyShape
from tests.support.replies import TOOLS, check_any_text, parse, read
from tests.support.response_templates import DESCRIBED

CALL = ("f", {"text": "12", "days": 2})
JSON_TEMPLATE, JSON_CALL = DESCRIBED["json"]


def shape_of(description):
    return ReplyShape(tools=TOOLS, template=ResponseTemplate(description))


@pytest.mark.parametrize("name", DESCRIBED)
def test_a_reply_is_read_as_its_template_says(name):
    description, call = DESCRIBED[name]
    text = f"<plan>\nHm.\n</plan>\nLet me see.\n{call}<|im_end|>"
    expected = [("reasoning", "Hm."), ("content", "Let me see."), CALL]
    assert read(shape_of(description), text) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", DESCRIBED)
def test_transformers_reads_the_same(name):
    parsing = pytest.importorskip("transformers.utils.chat_parsing.response_parser")
    description, call = DESCRIBED[name]
    text = f"<plan>Hm.</plan>Let me see.{call}"
    tools = [{"type": "function", "function": {"name": "f", "parameters": TOOLS.schemas["f"]}}]
    theirs = parsing.parse_response(text, description, prefix="", tools=tools)
    calls = [tuple(each["function"].values()) for each in theirs["tool_calls"]]
    expected = [("reasoning", theirs["thinking"]), ("content", theirs["content"]), *calls]
    assert read(shape_of(description), text) == expected


@pytest.mark.parametrize("name", DESCRIBED)
def test_any_text_parses_alike_however_it_is_divided(name):
    description, call = DESCRIBED[name]
    rng, with_calls = random.Random(name), 0
    pieces = [call, call[:-4], call[:16], "<plan>", "</plan>", "</use>", "x" * 300, *"<\n x"]
    for _ in range(60):
        text, chars = "".join(rng.choices(pieces, k=rng.randint(1, 8))), rng.randint(2, 20)
        chunks = [text[at : at + chars] for at in range(0, len(text), chars)]
        shape = replace(shape_of(description), one_call=rng.random() < 0.2)
        with_calls += ("call", "f") in check_any_text(shape, chunks, cut=rng.random() < 0.2)
    assert with_calls > 5


def test_the_prompt_may_have_opened_a_field():
    shape = shape_of(JSON_TEMPLATE)
    prompt = "<|im_start|>assistant\n<plan>Old</plan>Go<|im_start|>assistant\n<plan>So"
    shape = replace(shape, prefill=shape.template.prefill(prompt))
    assert read(shape, " far.</plan>Hi") == [("reasoning", " far."), ("content", "Hi")]


def test_a_long_thought_is_found_by_a_pattern_that_looks_ahead_to_its_end():
    thought = {"open_pattern": r"(?=[\s\S]*?</plan>)", "close": "</plan>"}
    shape = shape_of({"start_anchor": "x", "fields": {"thinking": thought, "content": {}}})
    parts = parse(shape, ["Hm, so" * 10] * 1000 + ["</plan>Hi"])
    assert parts == [("reasoning", "Hm, so" * 10_000), ("content", "Hi")]


def test_text_is_given_out_as_it_comes():
    parser = ReplyParser(shape_of(JSON_TEMPLATE))
    parser.push("<plan>Hm, so", parts := [])
    assert ([(each.kind, each.text) for each in parts], parser.thinking) == (
        [("reasoning", "Hm, so")],
        True,
    )


def test_a_call_that_cannot_be_read_or_was_cut_is_content():
    shape, broken = shape_of(DESCRIBED["python-call-list"][0]), "<use>[f(1)]</use>"
    assert read(shape, broken) == [("content", broken)]
    assert parse(shape_of(JSON_TEMPLATE), JSON_CALL[:-9], cut=True) == [("content", JSON_CALL[:-9])]


def test_a_pattern_that_backtracks_without_end_is_given_up():
    fields = {"thinking": {"open_pattern": "(a|aa)+(?<!a)b"}, "content": {}}
    shape = shape_of({"start_anchor": "x", "fields": fields})
    assert parse(shape, ["a" * 200 + "cb"]) == [("content", "a" * 200 + "cb")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version"),
        ({"start_anchor": None}, "start_anchor"),
        ({"fields": {"content": {"close_pattern": "("}}}, r"missing \)"),
        ({"fields": {"content": {"content": "yaml"}}}, "yaml"),
        ({"fields": {"content": {}, "thinking": {}}}, "only one field"),
        ({"fields": {"tool_calls": {"content": "xml-inline"}}}, "tag_pattern"),
    ],
)
def test_a_faulty_template_is_refused_with_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        ApiSettings(response_template=JSON_TEMPLATE | change)
