"""Turns arguments written as `<parameter=key>value</parameter>` into JSON, as they stream.

A string has no quotes there, so only the tool's schema tells "12" from 12.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from router.text.scanner import SPACE, Scanner, Sink, Step

# Some templates show the model its earlier values as Python prints them.
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


def pour_tagged_arguments(scanner: Scanner, schema: Mapping[str, Any], sink: Sink) -> Step[None]:
    """Takes them, and the `</function>` after them. A value that is cut short stays open."""
    sink("{")
    separator = ""
    while (yield from _accept_tag(scanner, "<parameter=")):
        key: list[str] = []
        yield from scanner.pour_until(">", key.append)
        yield from scanner.accept("\n")
        scanner.take()
        sink(f"{separator}{_json(name := ''.join(key))}: ")
        if not (yield from _pour_value(scanner, _types(schema, name), sink)):
            return
        separator = ", "
    yield from _accept_tag(scanner, "</function>")
    sink("}")


def _accept_tag(scanner: Scanner, tag: str) -> Step[bool]:
    yield from scanner.span(SPACE)
    found = yield from scanner.accept(tag)
    scanner.take()
    return found


def _pour_value(scanner: Scanner, types: list[Any], sink: Sink) -> Step[bool]:
    # A string, such as a file's text, is given out as it comes. Anything else has to be whole.
    streams = types == ["string"]
    parts: list[str] = []
    held = ""

    def add(text: str) -> None:
        # The last newline belongs to the closing tag, and any before it to the value.
        nonlocal held
        text, held = held + text, "\n" if (held + text).endswith("\n") else ""
        if streams:
            sink(_json(text.removesuffix("\n"))[1:-1])
        else:
            parts.append(text.removesuffix("\n"))

    sink('"' * streams)
    if not (yield from scanner.pour_until("</parameter>", add, trim="")):
        return False
    sink('"' if streams else _typed("".join(parts), types))
    return True


def _typed(text: str, types: list[Any]) -> str:
    literal = _PYTHON_LITERALS.get(text.strip(), text.strip())
    try:
        value = msgspec.json.decode(literal)
    except (msgspec.DecodeError, RecursionError):
        return _json(text)
    is_scalar = isinstance(value, str | int | float)
    return _json(text) if is_scalar and "string" in types else literal


def _types(schema: Mapping[str, Any], name: str) -> list[Any]:
    """The schema is the client's, and may have any shape."""
    properties = schema.get("properties")
    own = properties.get(name) if isinstance(properties, dict) else None
    if not isinstance(own, dict):
        return []
    choices = own["anyOf"] if isinstance(own.get("anyOf"), list) else [own]
    stated = [each.get("type") for each in choices if isinstance(each, dict)]
    return [kind for each in stated for kind in (each if isinstance(each, list) else [each])]


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
