"""Writes tool calls as a model of the format would."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from router.text.dialects import JSON, PYTHON, Literals, Tags, ToolFormat
from router.text.replies.parameter_types import kind_of
from router.text.replies.patterns import filled

# A function's name and its arguments.
Call = tuple[str, Mapping[str, Any]]


def around_calls(form: ToolFormat) -> tuple[str, str, str]:
    """The text before the first call, between two calls and after the last."""
    before, after = form.opener + "[" * form.listed, "]" * form.listed + form.closer
    return before, after + form.separator + before if form.wraps_each else form.separator, after


def head_of(form: ToolFormat, name: str) -> str:
    """It still has the field `$id`, if the format has one."""
    return filled(form.head, name=_json(name)[1:-1] if '"$name"' in form.head else name)


def write_calls(form: ToolFormat, calls: Sequence[Call], ids: Sequence[str] = ()) -> str:
    before, between, after = around_calls(form)
    written = []
    for at, (name, arguments) in enumerate(calls):
        call_id = ids[at] if ids else str(at)
        head, tail = (each.replace("$id", call_id) for each in (head_of(form, name), form.tail))
        written.append(head + _arguments(form.arguments, arguments) + tail)
    return before + between.join(written) + after


def _arguments(syntax: Tags | Literals, arguments: Mapping[str, Any]) -> str:
    if isinstance(syntax, Tags):
        return "".join(_element(syntax, key, value) for key, value in arguments.items())
    if syntax == JSON:
        return _json(arguments)
    pairs = (key + syntax.assignment + _literal(syntax, value) for key, value in arguments.items())
    return syntax.separator.join(pairs).join(syntax.brackets)


def before_value(tags: Tags, key: str, kind: str) -> str:
    return filled(tags.before_value, key=key, type=kind, is_string=_json(kind == "string"))


def _element(tags: Tags, key: str, value: Any) -> str:
    if tags.item and isinstance(value, dict):
        text = _arguments(tags, value)
    elif tags.item and isinstance(value, list):
        text = "".join(_element(tags, tags.item, each) for each in value)
    else:
        text = value if isinstance(value, str) else _json(value)
    return before_value(tags, key, kind_of(value)) + text + filled(tags.after_value, key=key)


def _literal(syntax: Literals, value: Any) -> str:
    if syntax == PYTHON:
        return _json(value) if isinstance(value, str) else repr(value)
    if isinstance(value, dict):
        return _arguments(syntax, value)
    if isinstance(value, list):
        return syntax.separator.join(_literal(syntax, each) for each in value).join("[]")
    is_raw = isinstance(value, str) and syntax.raw_quote
    return value.join([syntax.raw_quote] * 2) if is_raw else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
