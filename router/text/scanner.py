"""Reads text that is still arriving, as if all of it were there.

Each method is a generator that yields when it needs more text. A parser built from them
with `yield from` reads top to bottom, and cannot tell how its text was divided.
"""

import string
from collections.abc import Callable, Generator
from typing import TypeVar

from router.text.stop_strings import possible_start

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = " \t\r\n"
NAME_CHARS = string.ascii_letters + string.digits + "_-."


class Scanner:
    def __init__(self) -> None:
        # Text that has not been taken, and how far into it the parser has read.
        self._text = ""
        self._at = 0
        self.ended = False

    def feed(self, text: str) -> None:
        self._text += text

    def take(self) -> str:
        """What has been read since the last take. It cannot be read again."""
        taken, self._text, self._at = self._text[: self._at], self._text[self._at :], 0
        return taken

    def rewind(self) -> None:
        """Back to the last take."""
        self._at = 0

    def peek(self) -> Step[str]:
        """The next character; empty at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str) -> Step[bool]:
        """Reads `literal` if it is next. An empty one never is."""
        while (seen := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(seen):
                return False
            yield
        self._at += len(literal)
        return bool(literal)

    def span(self, chars: str) -> Step[str]:
        """Reads for as long as the characters are among `chars`."""
        start = self._at
        while (char := (yield from self.peek())) and char in chars:
            self._at += 1
        return self._text[start : self._at]

    def pour_until(self, marker: str, sink: Sink, *, trim: str = SPACE) -> Step[bool]:
        """Takes text into `sink` up to `marker`, then reads that and any of `trim` before it.

        False if the text ends first, as it does for an empty marker.
        """
        while True:
            found = self._text.find(marker, self._at) if marker else -1
            if found < 0 and (self.ended or not marker):
                self._at = len(self._text)
                sink(self.take())
                if self.ended:
                    return False
            else:
                end = found if found >= 0 else possible_start(self._text, marker)
                self._at = max(self._at, len(self._text[:end].rstrip(trim)))
                end -= self._at
                sink(self.take())
                if found >= 0:
                    self._at = end + len(marker)
                    return True
            yield

    def json_value(self, sink: Sink | None = None) -> Step[str]:
        """Reads one value, valid or not. With a sink it is taken as it comes, and not returned."""
        start, depth, quoted, escaped = self._at, 0, False, False
        while True:
            if sink is not None and self._at == len(self._text):
                sink(self.take())
            char = yield from self.peek()
            # No JSON has `<` outside a string: a tag closes a value that the model left open.
            if not char or (not quoted and (char == "<" or (not depth and char in ",]}"))):
                break
            self._at += 1
            if quoted:
                quoted, escaped = escaped or char != '"', not escaped and char == "\\"
            else:
                quoted = char == '"'
                depth += (char in "[{") - (char in "]}")
            if not quoted and not depth and char in '"]}':
                break
        if sink is None:
            return self._text[start : self._at]
        sink(self.take())
        return ""
