"""Parsing replies in tests, and the properties that must hold for any text."""

import json

from router.text.dialects import THINK, THOUGHT_FORMATS, TOOL_FORMAT_NAMES, family
from router.text.replies.calls import Toolset
from router.text.replies.patterns import filled, words
from router.text.reply_parser import ReplyParser, ReplyShape

_TYPES = {"text": "string", "days": "integer", "exact": "boolean", "list": "array", "box": "object"}
PROPERTIES = {key: {"type": kind} for key, kind in _TYPES.items()}
PROPERTIES["note"] = {"type": ["string", "null"]}
PROPERTIES["code"] = {"anyOf": [{"type": "string"}, {}]}
TOOLS = Toolset({"f": {"properties": PROPERTIES}, "g": None})
_THOUGHTS = {each.name: each for each in THOUGHT_FORMATS}


def shape_of(name, **fields):
    fields = {"tools": TOOLS, "thought": _THOUGHTS.get(name, THINK)} | fields
    return ReplyShape(tool_formats=family(name), **fields)


SHAPES = {name: shape_of(name) for name in TOOL_FORMAT_NAMES}


def parse(shape, chunks, *, cut=False):
    """A string is pushed a character at a time."""
    parser, parts = ReplyParser(shape), []
    for chunk in chunks:
        parser.push(chunk, parts)
    parser.push("", parts, last=True, cut=cut)
    return [(part.kind, part.text) for part in parts]


def read(shape, text):
    """The same whole and streamed. Calls are pairs of a name and parsed arguments."""
    parts = parse(shape, [text])
    assert parse(shape, text) == parts
    message = []
    for kind, each in parts:
        if kind == "arguments":
            message[-1] = (message[-1][1], json.loads(each))
        else:
            message.append((kind, each))
    return message


def fragments(shape):
    """Pieces of the shape's own syntax, from which nearly right replies can be made."""
    spellings = []
    for form in shape.tool_formats:
        spellings += [form.opener, form.head, form.tail, form.closer, form.ending]
        spellings += [getattr(form.arguments, key) for key in form.arguments.__slots__]
    if thought := shape.thought:
        spellings += [thought.opener, thought.closer, thought.answer_opener, *thought.framing]
    pieces = [
        filled(spelling, name=name, key=key, id="0", is_string=is_string, type="string")
        for spelling in spellings
        for name, key, is_string in (("f", "text", "true"), ("g", "note", "false"))
    ]
    pieces += [word for piece in pieces for word in words(piece)]
    return sorted({*pieces, *"{}[]()\"',:;=\\<` \n", "\\ud83e", "\\u00e9", "None", "1e999", "x"})


def check_any_text(shape, chunks, *, cut):
    text = "".join(chunks)
    whole = parse(shape, [text], cut=cut)
    assert parse(shape, chunks, cut=cut) == whole, text
    kinds = [kind for kind, _ in whole]
    # Each call has its arguments next, and no arguments lack a call.
    assert [k == "call" for k in kinds] == [k == "arguments" for k in [*kinds, ""][1:]], text
    assert kinds.count("call") <= 1 or not shape.one_call, text
    for kind, each in whole[:-1] if cut else whole:
        assert kind != "arguments" or isinstance(json.loads(each), dict), text
    if "call" not in kinds and shape.thought is None and shape.template is None:
        assert "".join(each for _, each in whole) == text
    return whole
