"""Reads tool calls in any format that `dialects.py` can describe."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from router.text.dialects import PYTHON, Literals, Tags, ToolFormat
from router.text.replies.literal_arguments import LiteralReader, decoded, reread_arguments
from router.text.replies.nested_arguments import ElementReader
from router.text.replies.parameter_types import ParameterTypes
from router.text.replies.patterns import first_word, pattern, words
from router.text.replies.scanner import MAX_MATCH_CHARS, SPACE, SPACES, Scanner, Sink, Step
from router.text.replies.tagged_arguments import TagReader

_BETWEEN_CALLS = re.compile(f"[{SPACE},;]*")
_PLAUSIBLE_NAME = re.compile(r"[\w.:/-]+")
_JSON_KEYS = re.compile(r'\{.*"(\w+)": ?"\$name".*"(\w+)": ?', re.DOTALL)
_PYTHON_STARTS = ("( )", "( $key =", "( **{")


@dataclass(frozen=True, slots=True)
class Toolset:
    # The name of each tool that may be called, and the schema of its arguments.
    schemas: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    # Tools that the model is shown, but may not call.
    excluded: Collection[str] = ()
    _types: dict[str, ParameterTypes] = field(default_factory=dict, compare=False)

    def types(self, name: str) -> ParameterTypes:
        if name not in self._types:
            self._types[name] = ParameterTypes(self.schemas.get(name))
        return self._types[name]


@cache
def json_keys(form: ToolFormat) -> tuple[str, str] | None:
    """The keys of the name and the arguments, if a call is one JSON object that has both."""
    found = _JSON_KEYS.fullmatch(form.head)
    return (found[1], found[2]) if found else None


def can_spell(form: ToolFormat, name: str) -> bool:
    """Outside JSON nothing is escaped, so some names cannot be told from the text around them."""
    return bool(json_keys(form) or _PLAUSIBLE_NAME.fullmatch(name))


def triggers(form: ToolFormat) -> tuple[str, ...]:
    """Where a call may begin. Models forget the opener, so a tag in the head counts too."""
    head = first_word(form.head)
    return tuple(filter(None, (first_word(form.opener), head if head.startswith("<") else "")))


class CallReader:
    def __init__(
        self,
        scanner: Scanner,
        forms: Sequence[ToolFormat],
        tools: Toolset,
        begin_call: Sink,
        sink: Sink,
        *,
        wants_more: Callable[[], bool] = lambda: True,
        only_known: bool = False,
    ) -> None:
        """A call of a tool that was not offered is still a call, unless `only_known`."""
        self._scanner = scanner
        self._forms = forms
        self._tools = tools
        self._begin_call = begin_call
        self._sink = sink
        self._wants_more = wants_more
        self._only_known = only_known
        # How far the attempts that failed have read.
        self._reached = 0

    def read(self, *, at_start: bool) -> Step[tuple[bool, str]]:
        """Reads a run of calls. Returns whether there was one, and any text that was not a call.

        That text is not searched again, which keeps the time linear.
        """
        scanner, start, found = self._scanner, self._scanner.position, False
        for form in self._forms:
            if found := (yield from self._run(form, at_start)):
                break
            scanner.seek(start)
            if self._reached - start > MAX_MATCH_CHARS:
                break
        return found, scanner.take(max(0, self._reached - scanner.position))

    def _run(self, form: ToolFormat, at_start: bool) -> Step[bool]:
        scanner = self._scanner
        yield from scanner.span(SPACES)
        is_opened = bool((yield from scanner.match(pattern(form.opener))))
        has_tag = first_word(form.head).startswith("<")
        if not (is_opened or has_tag or (form.bare and at_start)):
            return False
        yield from scanner.span(SPACES)
        is_list = (form.listed or bool(json_keys(form))) and (yield from scanner.accept("["))
        if not (is_opened or is_list or first_word(form.head)):
            return False
        # Without a tag, only the name tells a call from an answer that looks like one.
        is_certain = form.opener[0] in "<[]" if is_opened else has_tag and not form.opener
        yield from scanner.span(SPACES)
        if not (yield from self._call(form, is_certain)):
            return False
        while self._wants_more():
            yield from scanner.span(_BETWEEN_CALLS)
            start = scanner.position
            # Only an opener or a list tells a name from the words that may follow a call.
            may_go_on = is_list or first_word(form.head)
            if not (may_go_on and (yield from self._call(form, is_certain))):
                scanner.seek(start)
                break
        if self._wants_more():
            for spelling in ("]" * is_list, form.closer, form.ending):
                yield from self._skip(spelling)
            yield from scanner.span(SPACES)
        return True

    def _skip(self, spelling: str) -> Step[None]:
        """Word by word, because a model may leave out some of them."""
        for word in words(spelling):
            yield from self._scanner.span(SPACES)
            yield from self._scanner.match(pattern(word))

    def _call(self, form: ToolFormat, is_certain: bool) -> Step[bool]:
        scanner, syntax = self._scanner, form.arguments
        if keys := json_keys(form):
            if (yield from scanner.peek()) != "{":
                return False
            if not (found := (yield from self._json_call(form, keys, is_certain))):
                self._reached = max(self._reached, scanner.position)
            return found
        head = yield from scanner.match(pattern(form.head, _starts(form, is_certain)))
        if head is None or not self._may_call(name := head["name"].strip(), is_certain):
            return False
        self._begin_call(name)
        types = self._tools.types(name)
        yield from scanner.span(SPACES)
        if syntax == PYTHON and (yield from scanner.match(pattern("( **", ("{",)))):
            yield from LiteralReader(scanner, self._sink).arguments(types)
            yield from scanner.accept(")")
        elif isinstance(syntax, Literals) and (yield from scanner.sees(syntax.brackets[0])):
            yield from LiteralReader(scanner, self._sink, syntax).arguments(types)
        elif (yield from scanner.sees("{")):
            yield from LiteralReader(scanner, self._sink).arguments(types)
        elif isinstance(syntax, Tags) and syntax.item:
            yield from ElementReader(scanner, self._sink, syntax, types).arguments()
        elif isinstance(syntax, Tags):
            yield from TagReader(scanner, self._sink, form, syntax).arguments(types)
        else:
            self._sink("{}")
        yield from self._skip(form.tail)
        return True

    def _json_call(
        self, form: ToolFormat, keys: tuple[str, str], is_certain: bool, *, is_inner: bool = False
    ) -> Step[bool]:
        """`{"name": ..., "arguments": {...}}`, in either order and among any other keys."""
        scanner, values = self._scanner, LiteralReader(self._scanner, self._sink)
        name, arguments, has_begun = "", None, False
        scanner.take(1)
        while (key := (yield from self._key(values))) is not None:
            is_object = (yield from scanner.peek()) == "{"
            if has_begun:
                yield from values.collect()
            elif key == "function" and is_object and not is_inner:
                # The shape in which the model was shown its tools.
                has_begun = yield from self._json_call(form, keys, is_certain, is_inner=True)
                if not has_begun:
                    return False
            elif key in (keys[0], "name", "function"):
                name = decoded((yield from values.collect()))
                if not (isinstance(name, str) and self._may_call(name, is_certain)):
                    return False
            elif key not in (keys[1], "arguments", "parameters"):
                if not (is_certain or key in ("type", "id")):
                    return False
                yield from values.collect()
            elif name and is_object:
                has_begun = True
                self._begin_call(name)
                yield from values.arguments(self._tools.types(name))
            else:
                arguments = yield from values.collect()
        is_closed = yield from scanner.accept("}")
        if has_begun or not (name and (is_certain or arguments)):
            return has_begun
        if not is_closed and (arguments is None or scanner.is_at_cut):
            return False
        self._begin_call(name)
        # Some models write the arguments as a string of JSON.
        inner = decoded(arguments) if arguments and arguments.startswith('"') else arguments
        self._sink(reread_arguments(str(inner), self._tools.types(name)))
        return True

    def _key(self, values: LiteralReader) -> Step[str | None]:
        """Reads an object's next key, up to its value."""
        scanner = self._scanner
        yield from scanner.span(_BETWEEN_CALLS)
        if (yield from scanner.peek()) not in ('"', "'"):
            return None
        key = str(decoded((yield from values.collect())))
        yield from scanner.span(SPACES)
        yield from scanner.accept(":")
        yield from scanner.span(SPACES)
        return key

    def _may_call(self, name: str, is_certain: bool) -> bool:
        if name in self._tools.schemas:
            return True
        may_be_new = is_certain and not self._only_known and name not in self._tools.excluded
        return may_be_new and _PLAUSIBLE_NAME.fullmatch(name) is not None


@cache
def _starts(form: ToolFormat, is_certain: bool) -> tuple[str, ...]:
    """What must follow a head for it to be a call, and not a mention of one."""
    syntax = form.arguments
    if syntax == PYTHON:
        return _PYTHON_STARTS
    ends = (first_word(form.tail), first_word(form.closer))
    if isinstance(syntax, Literals):
        return (syntax.brackets[0], *ends)
    if is_certain and not form.head.rstrip().endswith("$name"):
        return ()
    return (first_word(syntax.before_value), "{", *ends)
