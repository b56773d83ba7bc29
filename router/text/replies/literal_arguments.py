"""Turns values written as JSON, as Python or as nearly either into valid JSON, as they stream.

Valid JSON that fits its schema passes unchanged. What a model leaves open is closed, unless the
reply was cut short.
"""

import json
import re
from typing import Any

import msgspec

from router.text.dialects import JSON, Literals
from router.text.replies.parameter_types import ANYTHING, Allowed, ParameterTypes, kind_of
from router.text.replies.scanner import SPACE, SPACES, Scanner, Sink, Step, finish, markers

# Clients parse the arguments by recursion, and so does the router when they are sent back.
MAX_DEPTH = 64
# A text that has to be read again all at once holds up other streams meanwhile.
MAX_REREAD_CHARS = 8 << 10
_MAX_REREAD_MARKS = 4000
_MAX_KEY_CHARS = 256
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_BETWEEN_ITEMS = re.compile(f"[{SPACE},]*")
_BARE_KEY = re.compile(r"""[^\s:=,{}\[\]()<>`"']*""")
_ANY_KEY = re.compile(r"""[\w\s"'.-]*""")
# No value has `<` or a backtick outside a string, so a tag or a fence closes what is left open.
_BARE_VALUE = re.compile(r'[^,}\])<`"\n]*')
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_AFTER_STRING = ",:}])<`"
_ESCAPE = re.compile(
    r"\\(?:(?P<json>[\"\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"
    r"|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
    r"|(?P<lone>u[dD][0-9a-fA-F]{3})|x(?P<byte>[0-9a-fA-F]{2})|(?P<quote>'))"
)
_HEX_ESCAPE = re.compile(r"[\\uxa-fA-F0-9]*")
_NO_VALUE: Any = object()


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def decoded(json_text: str) -> Any:
    try:
        return msgspec.json.decode(json_text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return _NO_VALUE


class LiteralReader:
    def __init__(self, scanner: Scanner, sink: Sink, syntax: Literals = JSON) -> None:
        # Whether it had to guess at something that is neither JSON nor Python.
        self.has_guessed = False
        self._scanner = scanner
        self._sink = sink
        self._syntax = syntax

    def arguments(self, types: ParameterTypes) -> Step[None]:
        """The opening bracket is next."""
        yield from self._container(0, types)

    def collect(self, *, gives_out: bool = False) -> Step[str]:
        """Returns the next value."""
        pieces: list[str] = []
        sink = self._sink

        def keep(text: str) -> None:
            pieces.append(text)
            if gives_out:
                sink(text)

        self._sink = keep
        yield from self.value()
        self._sink = sink
        return "".join(pieces)

    def value(self, depth: int = 0, allowed: Allowed = ANYTHING) -> Step[None]:
        scanner = self._scanner
        char = yield from scanner.peek()
        if char in _CLOSERS and depth < MAX_DEPTH:
            yield from self._container(depth)
        elif not (yield from self._sees_string()):
            yield from self._bare_value(allowed)
        elif not allowed.kinds or "string" in allowed.kinds:
            yield from self._string()
        else:
            # Some models put quotes around every value.
            written = yield from self.collect()
            text = decoded(written)
            typed = typed_value(text, allowed) if isinstance(text, str) else written
            self._sink(written if typed.startswith('"') else typed)

    def _container(self, depth: int, types: ParameterTypes | None = None) -> Step[None]:
        scanner = self._scanner
        opener = scanner.take(1)
        is_object, is_first = opener == "{" or types is not None, True
        self._sink("{" if is_object else "[")
        while True:
            gap = yield from scanner.span(_BETWEEN_ITEMS)
            if (yield from scanner.accept(_CLOSERS[opener])):
                self._sink(self._as_written(gap, 0, "") + ("}" if is_object else "]"))
                return
            separator = self._as_written(gap, int(not is_first), "" if is_first else ", ")
            if is_object:
                if (key := (yield from self._key(separator))) is None:
                    break
                yield from self.value(depth + 1, types.of(key) if types else ANYTHING)
            elif (yield from scanner.peek()) in "}])<`" and not (yield from self._sees_string()):
                break
            else:
                self._sink(separator)
                yield from self.value(depth + 1)
            is_first = False
        self._repair("}" if is_object else "]")

    def _key(self, separator: str) -> Step[str | None]:
        """Reads and gives out a key and its colon. None, with nothing read, if no key is next."""
        scanner, start = self._scanner, self._scanner.position
        if is_quoted := (yield from self._sees_string()):
            self._sink(separator)
            key = str(decoded((yield from self.collect(gives_out=True))))
        else:
            key = yield from scanner.span(_BARE_KEY, _MAX_KEY_CHARS)
        before = yield from scanner.span(SPACES)
        is_assigned = (yield from scanner.accept(":")) or (yield from scanner.accept("="))
        if not is_quoted:
            if not (key and is_assigned):
                scanner.seek(start)
                return None
            self._sink(separator + quoted(key))
        if is_assigned:
            after = yield from scanner.span(SPACES)
            self._sink(f"{before}:{after}" if self._syntax == JSON else ": ")
        else:
            self._repair(": ")
        return key

    def _as_written(self, gap: str, commas: int, usual: str) -> str:
        return gap if self._syntax == JSON and gap.count(",") == commas else usual

    def _sees_string(self) -> Step[bool]:
        scanner = self._scanner
        char = yield from scanner.peek()
        return char in _UNESCAPED or (yield from scanner.sees(self._syntax.raw_quote))

    def _string(self) -> Step[None]:
        scanner, raw_quote = self._scanner, self._syntax.raw_quote
        self._sink('"')
        if (yield from scanner.accept(raw_quote)):
            yield from scanner.pour_until(markers(raw_quote), self._text)
            is_closed = yield from scanner.accept(raw_quote)
        else:
            is_closed = yield from self._escaped_text()
        if is_closed:
            self._sink('"')
        else:
            self._repair('"')

    def _escaped_text(self) -> Step[bool]:
        """Reads a string with its quotes. False if it has no end."""
        scanner = self._scanner
        quote = scanner.take(1)
        is_triple = yield from scanner.accept(quote * 2)
        # Unescaped quotes come in pairs, as in "print("a", "b")".
        is_in_pair = False
        while True:
            yield from scanner.pour(_UNESCAPED[quote], self._text)
            if not (char := (yield from scanner.peek())):
                return False
            if char == "\\":
                yield from self._escape()
                continue
            scanner.take(1)
            ends = scanner.accept(quote * 2) if is_triple else self._sees_end_of_value(is_in_pair)
            if (yield from ends):
                return True
            is_in_pair = not is_in_pair
            self.has_guessed |= not is_triple
            self._text(quote)

    def _sees_end_of_value(self, is_in_pair: bool) -> Step[bool]:
        """If not, the quote before is one that the model forgot to escape."""
        scanner, start = self._scanner, self._scanner.position
        space = yield from scanner.span(SPACES)
        char = yield from scanner.peek()
        is_end = char in _AFTER_STRING or (bool(space) and char in _UNESCAPED)
        if is_in_pair and char == ",":
            scanner.take(1)
            yield from scanner.span(_ANY_KEY, _MAX_KEY_CHARS)
            is_end = (yield from scanner.peek()) in ":=}"
        elif is_in_pair and char == ")":
            is_end = self._syntax != JSON
        scanner.seek(start)
        return is_end

    def _escape(self) -> Step[None]:
        scanner, start = self._scanner, self._scanner.position
        ahead = yield from scanner.peek(2)
        if ahead in ("\\u", "\\x"):
            ahead = yield from scanner.span(_HEX_ESCAPE, len(r"\ud83e\udda9"))
            scanner.seek(start)
        if (found := _ESCAPE.match(ahead)) is None:
            self._text(scanner.take(1))
        elif found["json"]:
            self._sink(scanner.take(found.end()))
        else:
            scanner.take(found.end())
            self._text(chr(int(found["byte"], 16)) if found["byte"] else found["quote"] or "\ufffd")

    def _bare_value(self, allowed: Allowed) -> Step[None]:
        scanner = self._scanner
        text = yield from scanner.span(_BARE_VALUE)
        word = text.rstrip(SPACE)
        scanner.seek(scanner.position - len(text) + len(word))
        if not word:
            self._repair("null")
            return
        literal = _CONSTANTS.get(word.lower(), word)
        value = _NO_VALUE if word[0] in "[{" else decoded(literal)
        if value is _NO_VALUE:
            self.has_guessed = True
            self._sink(quoted(word))
        elif value is not None and kind_of(value) not in allowed.kinds:
            self._sink(quoted(word) if allowed.allows_string(word) else literal)
        else:
            self._sink(literal)

    def _text(self, text: str) -> None:
        self._sink(quoted(text)[1:-1])

    def _repair(self, text: str) -> None:
        self.has_guessed = True
        if not self._scanner.is_at_cut:
            self._sink(text)


def typed_value(text: str, allowed: Allowed) -> str:
    """The JSON for a value that was written without quotes, where "12" looks the same as 12."""
    literal = as_json(text.strip())
    if literal is None or (value := decoded(literal)) is _NO_VALUE:
        return quoted(text)
    kind = kind_of(value)
    if allowed.allows_string(text):
        is_listed = allowed.strings is not None
        if is_listed or kind not in allowed.kinds or kind not in ("null", "array", "object"):
            return quoted(text)
    elif "string" in allowed.kinds and kind not in allowed.kinds:
        return quoted(text)
    return literal


def as_json(text: str) -> str | None:
    """None unless the text is a JSON value or a Python literal."""
    if _is_usable(text):
        return text
    if len(text) > MAX_REREAD_CHARS:
        return None
    scanner = Scanner(text)
    reader = LiteralReader(scanner, lambda _: None)
    literal = finish(reader.collect())
    return literal if scanner.is_drained and not reader.has_guessed else None


def _is_usable(json_text: str) -> bool:
    """Whether it is valid JSON, and not too deep."""
    if (level := [decoded(json_text)]) == [_NO_VALUE]:
        return False
    for _ in range(MAX_DEPTH):
        level = [
            each
            for value in level
            if isinstance(value, list | dict)
            for each in (value.values() if isinstance(value, dict) else value)
        ]
        if not level:
            return True
    return False


def repaired(text: str, types: ParameterTypes | None = None) -> str:
    """Valid JSON for a value that could not be given out as it came. Raises ValueError."""
    text = text.strip()
    if len(text) > MAX_REREAD_CHARS and _is_usable(text):
        return text
    if sum(map(text.count, ",\\\"'")) > _MAX_REREAD_MARKS:
        raise ValueError("the text is not JSON, and would take too long to repair")
    pieces: list[str] = []
    reader = LiteralReader(Scanner(text), pieces.append)
    finish(reader.arguments(types) if types else reader.value())
    return "".join(pieces)


def reread_arguments(text: str, types: ParameterTypes) -> str:
    try:
        return repaired(text, types) if text.lstrip().startswith("{") else "{}"
    except ValueError:
        return f'{{"invalid_json": {quoted(text)}}}'
