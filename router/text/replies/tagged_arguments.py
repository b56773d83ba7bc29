"""Turns arguments written as `<parameter=key>value</parameter>` or the like into JSON.

A string has no quotes there, so only the tool's schema tells "12" from 12. Nothing is escaped
either, so only what follows a tag tells whether it ends a value or belongs to it.
"""

from router.text.dialects import Tags, ToolFormat
from router.text.replies.literal_arguments import quoted, typed_value
from router.text.replies.parameter_types import Allowed, ParameterTypes
from router.text.replies.patterns import first_word, pattern
from router.text.replies.scanner import SPACES, Scanner, Sink, Step, markers

_STRING = Allowed(frozenset({"string"}))
# A longer value cannot be a way to write null.
_MAX_NULL_CHARS = 8


class TagReader:
    def __init__(self, scanner: Scanner, sink: Sink, form: ToolFormat, tags: Tags) -> None:
        self._scanner = scanner
        self._sink = sink
        self._form = form
        self._tags = tags
        self._seen: set[str] = set()

    def arguments(self, types: ParameterTypes) -> Step[None]:
        scanner, tags = self._scanner, self._tags
        self._sink("{")
        while True:
            yield from scanner.span(SPACES)
            if (found := (yield from scanner.match(pattern(tags.before_value)))) is None:
                break
            key, fields = found["key"].strip(), found.groupdict()
            is_string = "true" if fields.get("type") == "string" else fields.get("is_string")
            is_string = is_string or ("false" if "type" in fields else None)
            self._sink(f"{', ' * bool(self._seen)}{quoted(key)}: ")
            self._seen.add(key)
            allowed = types.of(key)
            if is_string == "true" and (not allowed.kinds or "string" in allowed.kinds):
                allowed = _STRING
            elif is_string == "false":
                allowed = Allowed(allowed.kinds - {"string"}) if len(allowed.kinds) > 1 else allowed
            if tags.before_value.endswith("\n"):
                yield from scanner.accept("\n")
            value = UnquotedValue(
                self._sink, allowed, ends_with_newline=tags.after_value[0] == "\n"
            )
            is_closed = yield from self._pour_value(value, types)
            if not is_closed and scanner.is_at_cut:
                value.cut()
                return
            value.close(lacks_its_tag=not is_closed)
        if not scanner.is_at_cut:
            self._sink("}")

    def _pour_value(self, value: "UnquotedValue", types: ParameterTypes) -> Step[bool]:
        """False if the value lacks its closing tag."""
        scanner, tags, form = self._scanner, self._tags, self._form
        ends = (tags.after_value, tags.before_value, form.tail, form.closer)
        while (yield from scanner.pour_until(markers(*map(first_word, ends)), value.add)):
            start = scanner.position
            if (yield from self._reads(tags.after_value, then=(*ends[1:], form.opener, form.head))):
                return True
            if found := (yield from scanner.match(pattern(tags.before_value))):
                key = found["key"].strip()
                is_end = key not in self._seen and types.may_have(key)
            else:
                is_end = (yield from self._reads(form.tail, then=(form.closer, form.head))) or (
                    yield from self._reads(form.closer, then=(form.opener,))
                )
            scanner.seek(start)
            if is_end:
                return False
            value.add(scanner.take(1))
        return False

    def _reads(self, tag: str, then: tuple[str, ...]) -> Step[bool]:
        """Reads the tag if the reply ends after it, or goes on with one of the others."""
        scanner, start = self._scanner, self._scanner.position
        if not (yield from scanner.match(pattern(tag))):
            return False
        yield from scanner.span(SPACES)
        for word in map(first_word, then):
            # At a cut, the next tag may have only begun.
            if (yield from scanner.sees(word)) or (
                scanner.ended and word.startswith((yield from scanner.peek(len(word) + 1)))
            ):
                return True
        scanner.seek(start)
        return False


class UnquotedValue:
    """A string, such as a file's text, is given out as it comes. Anything else has to be whole."""

    def __init__(self, sink: Sink, allowed: Allowed, *, ends_with_newline: bool) -> None:
        self._sink = sink
        self._allowed = allowed
        self._ends_with_newline = ends_with_newline
        self._may_stream = allowed.kinds - {"null"} == _STRING.kinds
        self._streams = False
        self._pieces: list[str] = []
        # The last newline may belong to the closing tag.
        self._newline = ""
        if allowed.kinds == _STRING.kinds:
            self._begin_string()

    def add(self, text: str) -> None:
        text, self._newline = self._newline + text, "\n" * text.endswith("\n")
        self._give(text.removesuffix("\n"))

    def close(self, *, lacks_its_tag: bool) -> None:
        if not (self._ends_with_newline or lacks_its_tag):
            self._give(self._newline)
        self._sink('"' if self._streams else typed_value("".join(self._pieces), self._allowed))

    def cut(self) -> None:
        if self._may_stream and not self._streams:
            self._begin_string()

    def _give(self, text: str) -> None:
        if self._streams:
            self._sink(quoted(text)[1:-1])
            return
        self._pieces.append(text)
        if self._may_stream and sum(map(len, self._pieces)) > _MAX_NULL_CHARS:
            self._begin_string()

    def _begin_string(self) -> None:
        self._streams = True
        self._sink(quoted("".join(self._pieces))[:-1])
