"""Turns the text of a `response_template`'s field `tool_calls` into names and JSON arguments."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import regex

from router.text.dialects import family
from router.text.replies.calls import CallReader, Toolset
from router.text.replies.literal_arguments import (
    as_json,
    quoted,
    repaired,
    reread_arguments,
    typed_value,
)
from router.text.replies.parameter_types import ParameterTypes
from router.text.replies.response_template import Content, ContentOptions, FieldSpec
from router.text.replies.scanner import Scanner, finish

# The patterns come with the model, and some take quadratic time or worse on a text that they miss.
PATTERN_TIMEOUT_S = 0.05
_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")


@dataclass(frozen=True, slots=True)
class _Unquoted:
    """A value whose type is for the tool's schema to say. `value` is what it is without one."""

    text: str
    value: Any


def calls_in(
    body: str, captures: dict[str, str], spec: FieldSpec, tools: Toolset
) -> list[tuple[str, str]]:
    """Empty if the text is not what the template describes."""
    try:
        value = _parse(body, spec.content, spec.content_args)
        if spec.transform_each:
            value = [_transform(spec.transform, captures | each) for each in value]
        elif spec.transform is not None:
            value = _transform(spec.transform, captures | {"content": value})
        calls = [each.get("function", each) for each in (value if type(value) is list else [value])]
        return [_call(each["name"], each.get("arguments"), tools) for each in calls]
    except (ValueError, TypeError, KeyError, AttributeError, TimeoutError):
        # The model's text had another shape than the transform expects.
        return []


def _call(name: Any, arguments: Any, tools: Toolset) -> tuple[str, str]:
    if not isinstance(name, str) or not (name := name.strip()) or name in tools.excluded:
        raise ValueError("the call names no tool that may be called")
    types = tools.types(name)
    if not isinstance(arguments, dict):
        return name, reread_arguments(str(arguments), types)
    pairs = (f"{quoted(key)}: {_argument(key, value, types)}" for key, value in arguments.items())
    return name, reread_arguments(", ".join(pairs).join("{}"), types)


def _argument(key: str, value: Any, types: ParameterTypes) -> str:
    if isinstance(value, _Unquoted) and types.of(key).kinds:
        return typed_value(value.text, types.of(key))
    return json.dumps(value, ensure_ascii=False, default=lambda each: each.value)


def _parse(text: str, content: Content, options: ContentOptions) -> Any:
    match content:
        case "json":
            return json.loads(repaired(_with_plain_quotes(text, options)))
        case "python-call-list":
            return _python_calls(text)
        case "xml-inline":
            tags = regex.finditer(options.tag_pattern, text, regex.S, timeout=PATTERN_TIMEOUT_S)
            return _pairs((each.groupdict() for each in tags), options)
        case "kv-lines":
            lines = (line.partition(options.kv_sep) for line in text.split(options.line_sep))
            pairs = ({"key": k.strip(), "value": v.strip()} for k, found, v in lines if found)
            return _pairs(pairs, options)
    return text.strip() if options.strip else text


def _pairs(found: Iterator[dict[str, Any]], options: ContentOptions) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for groups in found:
        text, parser, by = groups.get("value") or "", options.value_parser, options.value_parser_by
        if by is not None:
            parser = by.parsers.get(groups.get(by.group) or "", parser)
        value = text
        if parser is not None and parser.name == "text":
            value = text.strip() if parser.args.strip else text
        elif parser is not None:
            literal = as_json(_with_plain_quotes(text, parser.args).strip())
            value = text.strip() if literal is None else json.loads(literal)
        unquoted = _Unquoted(value if isinstance(value, str) else text, value)
        values.setdefault(groups["key"], []).append(value if by else unquoted)
    return {
        key: each if options.merge_duplicates and len(each) > 1 else each[-1]
        for key, each in values.items()
    }


def _with_plain_quotes(text: str, options: ContentOptions) -> str:
    for opener, closer in options.string_delims:
        string = f"(?s){regex.escape(opener)}(.*?){regex.escape(closer)}"
        text = regex.sub(string, lambda found: quoted(found[1]), text, timeout=PATTERN_TIMEOUT_S)
    return text


def _python_calls(text: str) -> list[dict[str, Any]]:
    scanner, form = Scanner(f"<|python_start|>{text}"), family("pythonic")[-1]
    calls: list[tuple[str, list[str]]] = []
    reader = CallReader(
        scanner,
        [form],
        Toolset(),
        lambda name: calls.append((name, [])),
        lambda piece: calls[-1][1].append(piece),
    )
    finish(reader.read(at_start=True))
    if not scanner.is_drained:
        raise ValueError("the text is not only a list of calls")
    return [{"name": name, "arguments": "".join(pieces)} for name, pieces in calls]


def _transform(shape: Any, scope: dict[str, Any]) -> Any:
    if isinstance(shape, dict):
        return {key: _transform(each, scope) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_transform(each, scope) for each in shape]
    if not (isinstance(shape, str) and (found := _PLACEHOLDER.fullmatch(shape))):
        return shape
    value: Any = scope
    for key in found[1].split("."):
        value = value[key]
    return value.value if isinstance(value, _Unquoted) else value
