"""Splits a reply, as it streams, into reasoning, content and tool calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal

from router.text.dialects import ThoughtFormat, ToolFormat
from router.text.replies.calls import CallReader, Toolset, triggers
from router.text.replies.literal_arguments import decoded
from router.text.replies.patterns import first_word, pattern
from router.text.replies.response_template import ResponseTemplate
from router.text.replies.scanner import SPACE, SPACES, Markers, Scanner, Sink, Step, markers
from router.text.replies.template_reader import TemplateReader

PartKind = Literal["reasoning", "content", "call", "arguments"]

# A call in a thought is only a draft if the thought goes on for longer than this after it.
_MAX_AFTER_CALL_CHARS = 200
_ANY_TEXT = re.compile(".*", re.DOTALL)


@dataclass(slots=True)
class Part:
    """The text of a `call` is the function's name. `arguments` belong to the call before them."""

    kind: PartKind
    text: str


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What to look for in a reply."""

    thought: ThoughtFormat | None = None
    # The prompt ends with the thought's opener.
    starts_in_thought: bool = False
    tool_formats: tuple[ToolFormat, ...] = ()
    tools: Toolset = field(default_factory=Toolset)
    one_call: bool = False
    # It takes the place of the formats. `prefill` is the part of the reply that the prompt has.
    template: ResponseTemplate | None = None
    prefill: str = ""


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
        # Those of the latest call.
        self._arguments: list[str] = []
        # Whitespace that is dropped if a call or the end of a thought comes next.
        self._space: list[str] = []
        # While the parser is only passing text on: its kind, and the markers that would end it.
        self._prose: tuple[PartKind, Markers] | None = None
        # The same, when nothing is held back either. Text with no hint of a marker skips the steps.
        self._shortcut: tuple[PartKind, Callable[[str], object]] | None = None
        self._by_template: TemplateReader | None = None
        if shape.template is None:
            self._steps = self._reply()
        else:
            reader = TemplateReader(shape.template, shape.tools, self._emit_any, self._wants_more)
            self._by_template, self._steps = reader, reader.read(self._scanner, shape.prefill)

    def push(self, text: str, parts: list[Part], *, last: bool = False, cut: bool = False) -> None:
        """Adds to `parts` what is now certain. A reply is `cut` if the model did not end it."""
        self._parts = parts
        if (shortcut := self._shortcut) and not last and not shortcut[1](text):
            self._emit(shortcut[0], text)
            return
        scanner = self._scanner
        scanner.feed(text)
        scanner.ended, scanner.is_cut = last, cut
        next(self._steps, None)
        prose = self._prose if scanner.is_drained and not self._space else None
        self._shortcut = (prose[0], prose[1].hint.search) if prose else None
        if self._by_template and not self.complete:
            self._shortcut = self._by_template.shortcut()

    def has_unfinished_call(self) -> bool:
        """After the last push: whether the reply was cut in the middle of a call's arguments."""
        return self.calls > 0 and not isinstance(decoded("".join(self._arguments)), dict)

    def _emit(self, kind: PartKind, text: str) -> None:
        if kind == "arguments":
            self._arguments.append(text)
        if self._parts and (part := self._parts[-1]).kind == kind != "call":
            # With no other reference to it, Python extends a string in place and copies nothing.
            whole, part.text = part.text, ""
            whole += text
            part.text = whole
        elif text:
            self._parts.append(Part(kind, text))

    def _emit_prose(self, kind: PartKind, text: str) -> None:
        if words := text.rstrip(SPACE):
            self._emit(kind, "".join([*self._space, words]))
            self._space.clear()
        if len(words) < len(text):
            self._space.append(text[len(words) :])

    def _emit_space(self, kind: PartKind) -> None:
        self._emit(kind, "".join(self._space))
        self._space.clear()

    def _begin_call(self, name: str) -> None:
        self._space.clear()
        self._arguments.clear()
        self.calls += 1
        self._emit("call", name)

    def _wants_more(self) -> bool:
        self.complete = self._shape.one_call and self.calls > 0
        return not self.complete

    def _pour_prose(self, kind: PartKind, until: Markers) -> Step[bool]:
        self._scanner.forget()
        self._prose = (kind, until)
        sink = partial(self._emit_prose if until.words else self._emit, kind)
        found = yield from self._scanner.pour_until(until, sink)
        self._prose = None
        self._scanner.keep()
        return found

    def _reply(self) -> Step[None]:
        scanner, shape, thought = self._scanner, self._shape, self._shape.thought
        scanner.keep()
        framing: tuple[str, ...] = ()
        if thought is not None:
            framing = yield from self._opening(thought)
        has_messages = thought is not None and bool(thought.next_message)
        until = _markers(shape.tool_formats, framing)
        calls = CallReader(
            scanner,
            shape.tool_formats,
            shape.tools,
            self._begin_call,
            partial(self._emit, "arguments"),
            wants_more=self._wants_more,
        )
        at_start = True
        while not self.complete and (at_start or (yield from self._pour_prose("content", until))):
            if thought and has_messages and (yield from scanner.match(pattern(thought.opener))):
                yield from self._thought(thought)
                continue
            found, text = yield from calls.read(at_start=at_start)
            if not (found or text):
                if thought and (yield from self._skip_any(thought.other_openers)):
                    yield from self._thought(thought)
                    continue
                if (yield from self._skip_any(framing)):
                    at_start = at_start or has_messages
                    continue
                text = "" if at_start else scanner.take(1)
            self._emit_prose("content", text)
            at_start = False
        self._emit_space("content")

    def _skip_any(self, spellings: tuple[str, ...]) -> Step[bool]:
        for spelling in spellings:
            if (yield from self._scanner.match(pattern(spelling))):
                return True
        return False

    def _opening(self, thought: ThoughtFormat) -> Step[tuple[str, ...]]:
        """Reads up to the answer. Returns the markers that are to be left out of it."""
        scanner, start = self._scanner, self._scanner.position
        yield from scanner.span(SPACES)
        is_opened = yield from scanner.match(pattern(thought.opener))
        if is_opened or self.thinking or (yield from scanner.sees(thought.closer)):
            yield from self._thought(thought)
            start = scanner.position
        if not thought.next_message and (yield from scanner.match(pattern(thought.answer_opener))):
            yield from scanner.span(SPACES)
            return (*thought.framing, thought.answer_closer)
        scanner.seek(start)
        return thought.framing

    def _thought(self, thought: ThoughtFormat) -> Step[None]:
        scanner, closer = self._scanner, markers(thought.closer)
        self._emit_space("content")
        self.thinking = True
        yield from scanner.span(SPACES)
        until = _markers(self._shape.tool_formats, (), thought.closer)
        found = yield from self._pour_prose("reasoning", until)
        if found and not (yield from scanner.sees(thought.closer)):
            # A scanner of its own ends where the thought does, even in the middle of a call.
            rest = Scanner()
            steps = self._thought_with_calls(rest)
            is_closed = yield from scanner.pour_until(closer, _driver(rest, steps))
            rest.ended, rest.is_cut = True, is_closed or scanner.is_cut
            next(steps, None)
        if (yield from scanner.accept(thought.closer)):
            self._space.clear()
        self._emit_space("reasoning")
        self.thinking = False
        yield from scanner.span(SPACES)

    def _thought_with_calls(self, scanner: Scanner) -> Step[None]:
        """Calls are real if the reply ends with them, for the model forgot to close its thought."""
        shape, sink = self._shape, partial(self._emit_prose, "reasoning")
        until = _markers(shape.tool_formats, ())
        drafts: list[tuple[str, list[str]]] = []
        calls = CallReader(
            scanner,
            shape.tool_formats,
            shape.tools,
            lambda name: drafts.append((name, [])),
            lambda text: drafts[-1][1].append(text),
            only_known=True,
        )
        while (yield from scanner.pour_until(until, sink)):
            start = scanner.keep()
            while (result := (yield from calls.read(at_start=False))) == (True, ""):
                pass
            if drafts:
                end = scanner.position
                after = result[1] + (yield from scanner.span(_ANY_TEXT, _MAX_AFTER_CALL_CHARS))
                if not ((yield from scanner.peek()) or scanner.is_cut or until.whole.search(after)):
                    for name, pieces in drafts[: 1 if shape.one_call else None]:
                        self._begin_call(name)
                        self._emit("arguments", "".join(pieces))
                    self._emit("content", after)
                    return
                scanner.seek(end)
                drafts.clear()
            sink(scanner.since(start) or scanner.take(1))

    def _emit_any(self, kind: PartKind, text: str) -> None:
        self.thinking = kind == "reasoning"
        if kind == "call":
            self._begin_call(text)
        else:
            self._emit(kind, text)


@cache
def _markers(forms: tuple[ToolFormat, ...], framing: tuple[str, ...], closer: str = "") -> Markers:
    words = [word for form in forms for word in triggers(form)]
    return markers(*words, *map(first_word, framing), closer)


def _driver(scanner: Scanner, steps: Step[None]) -> Sink:
    def feed(text: str) -> None:
        scanner.feed(text)
        next(steps, None)

    return feed


def parse_whole(shape: ReplyShape, text: str) -> list[Part]:
    parts: list[Part] = []
    ReplyParser(shape).push(text, parts, last=True)
    return parts
