"""Splits a reply, as it streams, into reasoning, content and tool calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import msgspec

from router.text.dialects import ThoughtTags, ToolFormat
from router.text.scanner import NAME_CHARS, SPACE, Scanner, Step
from router.text.tagged_arguments import pour_tagged_arguments

PartKind = Literal["reasoning", "content", "call", "arguments"]


@dataclass(slots=True)
class Part:
    """The text of a `call` is the function's name. `arguments` belong to the call before them."""

    kind: PartKind
    text: str


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What to look for in a reply."""

    thought: ThoughtTags | None = None
    # The prompt ends with the thought's opener.
    starts_in_thought: bool = False
    tool_format: ToolFormat | None = None
    # The name of each tool that may be called, and the schema of its arguments.
    tools: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    one_call: bool = False
    # Tools that the model is shown, but may not call.
    excluded: Collection[str] = ()


class ReplyParser:
    """What looks like a call and turns out not to be one is content; nothing raises."""

    def __init__(self, shape: ReplyShape) -> None:
        self.calls = 0
        self.thinking = shape.starts_in_thought
        # The reply has all the calls that it may have.
        self.complete = False
        self._shape = shape
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._steps = self._reply()

    def push(self, text: str, parts: list[Part], *, last: bool = False) -> None:
        """Adds to `parts` what is now certain."""
        self._parts = parts
        self._scanner.feed(text)
        self._scanner.ended = last
        next(self._steps, None)

    def _emit(self, kind: PartKind, text: str) -> None:
        if self._parts and self._parts[-1].kind == kind != "call":
            self._parts[-1].text += text
        elif text:
            self._parts.append(Part(kind, text))

    def _reply(self) -> Step[None]:
        scanner, tools = self._scanner, self._shape.tool_format
        if self._shape.thought is not None:
            yield from self._thought(self._shape.thought)
        if tools is not None and tools.bare and not (yield from self._calls(tools, opened=False)):
            scanner.rewind()
        opener, content = tools.opener if tools else "", partial(self._emit, "content")
        while not self.complete and (yield from scanner.pour_until(opener, content)):
            assert tools is not None
            if not (yield from self._calls(tools, opened=True)):
                scanner.rewind()
                yield from scanner.span(SPACE)
                yield from scanner.accept(opener)

    def _thought(self, tags: ThoughtTags) -> Step[None]:
        scanner = self._scanner
        yield from scanner.span(SPACE)
        if not (yield from scanner.accept(tags.opener)) and not self.thinking:
            scanner.rewind()
            return
        self.thinking = True
        yield from self._drop(SPACE)
        yield from scanner.pour_until(tags.closer, partial(self._emit, "reasoning"))
        self.thinking = False
        yield from self._drop(SPACE)

    def _calls(self, tools: ToolFormat, *, opened: bool) -> Step[bool]:
        """Reads a run of calls and what separates them. False, with nothing taken, for none."""
        scanner, calls_before = self._scanner, self.calls
        yield from scanner.span(SPACE + "[")
        while (yield from self._call(tools, opened, first=self.calls == calls_before)):
            scanner.take()
            if self._shape.one_call:
                self.complete = True
                break
            yield from self._drop(SPACE + ",;]")
            if (yield from scanner.accept(tools.closer)):
                yield from self._drop(SPACE)
                break
        if self.calls > calls_before:
            scanner.rewind()
        return self.calls > calls_before

    def _call(self, tools: ToolFormat, opened: bool, *, first: bool) -> Step[bool]:
        if (yield from self._scanner.accept("{")):
            return (yield from self._json_call(opened))
        if tools.tagged:
            return (yield from self._tagged_call())
        # Only the opener tells a name from the words that may follow a call.
        return opened and first and (yield from self._named_call(tools))

    def _json_call(self, opened: bool) -> Step[bool]:
        """`{"name": ..., "arguments": {...}}`, in either order and among any other keys."""
        scanner = self._scanner
        name = arguments = None
        begun = False
        while (key := (yield from self._key())) is not None:
            if key == "name" and not begun:
                name = _string((yield from scanner.json_value()))
                # With no opener, only the name tells a call from an answer in JSON.
                if not self._may_call(name) or not (opened or name in self._shape.tools):
                    return False
            elif key not in ("arguments", "parameters") or begun:
                yield from scanner.json_value()
            elif name and (yield from scanner.peek()) == "{":
                begun = True
                yield from self._stream_call(name)
            else:
                arguments = yield from scanner.json_value()
            if begun:
                scanner.take()
        closed = yield from scanner.accept("}")
        if begun or not (closed and name and (opened or arguments)):
            return begun
        self._begin_call(name)
        # Some models write the arguments as a string of JSON.
        arguments = _string(arguments or "") or arguments or ""
        self._emit("arguments", arguments if arguments.startswith("{") else "{}")
        return True

    def _named_call(self, tools: ToolFormat) -> Step[bool]:
        """`name[ARGS]{...}`, perhaps with an id of the model's own before the arguments."""
        scanner = self._scanner
        if not tools.name_ends or not self._may_call(name := (yield from scanner.span(NAME_CHARS))):
            return False
        for marker in tools.name_ends:
            if (yield from scanner.accept(marker)):
                yield from scanner.span(NAME_CHARS + SPACE)
        if (yield from scanner.peek()) != "{":
            return False
        yield from self._stream_call(name)
        return True

    def _tagged_call(self) -> Step[bool]:
        scanner = self._scanner
        if not (yield from scanner.accept("<function=")):
            return False
        name = yield from scanner.span(NAME_CHARS)
        if not self._may_call(name) or not (yield from scanner.accept(">")):
            return False
        scanner.take()
        self._begin_call(name)
        sink = partial(self._emit, "arguments")
        yield from pour_tagged_arguments(scanner, self._shape.tools.get(name) or {}, sink)
        return True

    def _may_call(self, name: str | None) -> bool:
        return bool(name) and name not in self._shape.excluded

    def _key(self) -> Step[str | None]:
        """Reads an object's next key, up to its value."""
        scanner = self._scanner
        yield from scanner.span(SPACE + ",")
        if (yield from scanner.peek()) != '"':
            return None
        key = _string((yield from scanner.json_value()))
        yield from scanner.span(SPACE + ":")
        return key

    def _stream_call(self, name: str) -> Step[None]:
        self._scanner.take()
        self._begin_call(name)
        yield from self._scanner.json_value(partial(self._emit, "arguments"))

    def _begin_call(self, name: str) -> None:
        self.calls += 1
        self._emit("call", name)

    def _drop(self, chars: str) -> Step[None]:
        yield from self._scanner.span(chars)
        self._scanner.take()


def _string(json_text: str) -> str | None:
    try:
        return msgspec.json.decode(json_text, type=str)
    except (msgspec.DecodeError, UnicodeError):
        return None
