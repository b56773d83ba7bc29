"""Turns arguments written as nested elements, `<stops><item>Cork</item></stops>`, into JSON."""

from router.text.dialects import Tags
from router.text.replies.literal_arguments import MAX_DEPTH, quoted
from router.text.replies.parameter_types import ParameterTypes, Path
from router.text.replies.patterns import first_word, pattern
from router.text.replies.scanner import SPACES, Scanner, Sink, Step, markers
from router.text.replies.tagged_arguments import UnquotedValue


class ElementReader:
    """Every tag begins with a marker that no text has, so a value ends at the next tag."""

    def __init__(self, scanner: Scanner, sink: Sink, tags: Tags, types: ParameterTypes) -> None:
        self._scanner = scanner
        self._sink = sink
        self._tags = tags
        self._types = types

    def arguments(self) -> Step[None]:
        yield from self._children((), is_array=False)

    def _children(self, path: Path, *, is_array: bool) -> Step[None]:
        scanner, separator = self._scanner, ""
        self._sink("[" if is_array else "{")
        while (key := (yield from self._tag(self._tags.before_value))) is not None:
            self._sink(separator if is_array else f"{separator}{quoted(key)}: ")
            yield from self._value((*path, None if is_array else key))
            start = scanner.position
            if (yield from self._tag(self._tags.after_value)) != key:
                scanner.seek(start)
            separator = ", "
        if not scanner.is_at_cut:
            self._sink("]" if is_array else "}")

    def _value(self, path: Path) -> Step[None]:
        scanner, start, allowed = self._scanner, self._scanner.position, self._types.at(path)
        containers = allowed.kinds & {"array", "object"}
        if (containers or not allowed.kinds) and len(path) < MAX_DEPTH:
            child = yield from self._tag(self._tags.before_value)
            is_empty = child is None and (yield from self._tag(self._tags.after_value)) is not None
            scanner.seek(start)
            if child is not None or (is_empty and containers and "string" not in allowed.kinds):
                is_array = child == self._tags.item and containers != {"object"}
                yield from self._children(path, is_array=is_array or containers == {"array"})
                return
        value = UnquotedValue(self._sink, allowed, ends_with_newline=False)
        yield from scanner.pour_until(markers(first_word(self._tags.before_value)), value.add)
        if scanner.is_at_cut:
            value.cut()
        else:
            value.close(lacks_its_tag=False)

    def _tag(self, spelling: str) -> Step[str | None]:
        """Reads such a tag if it is next, and returns its key."""
        yield from self._scanner.span(SPACES)
        found = yield from self._scanner.match(pattern(spelling))
        return found["key"] if found else None
