"""Reads text that is still arriving, as if all of it were there.

Most methods are generators that yield when they need more text. A parser built from them with
`yield from` reads top to bottom, and cannot tell how its text was divided.
"""

import re
import sys
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = " \t\r\n"
SPACES = re.compile(f"[{SPACE}]*")
# More than any pattern of `patterns.py` can match.
MAX_MATCH_CHARS = 2048


class Markers:
    """Words to look for in text."""

    def __init__(self, words: frozenset[str]) -> None:
        self.words = words
        whole = [re.escape(word) for word in sorted(words, key=len, reverse=True)]
        begun = sorted({word[:chars] for word in words for chars in range(1, len(word))})
        self.whole = re.compile("|".join(whole) or "(?!)")
        self.whole_or_begun = re.compile(
            "|".join([*whole, *(re.escape(each) + r"\Z" for each in begun)]) or "(?!)"
        )
        first_chars = re.escape("".join({word[0] for word in words}))
        # Text without this is certain to have no marker, nor the space that comes before one.
        self.hint = re.compile(rf"[{first_chars}]|[{SPACE}]\Z" if words else "(?!)")


@cache
def markers(*words: str) -> Markers:
    return Markers(frozenset(filter(None, words)))


@cache
def unfinished(pattern: regex.Pattern[str]) -> regex.Pattern[str]:
    """Matches only partially: wherever more text could still make or change a match of `pattern`.

    The pattern itself would prefer any whole match, even one that more text would overrule.
    """
    return regex.compile(rf"(?>{pattern.pattern})(*FAIL)", pattern.flags)


class Scanner:
    def __init__(self, whole_text: str | None = None) -> None:
        self.ended = whole_text is not None
        # The text ended at a limit, and not because its writer had finished.
        self.is_cut = False
        self._text = whole_text or ""
        self._at = 0
        # How much came before `_text`, and the part of it that may still be needed. That part is a
        # list, because adding to one long string for each token would take quadratic time.
        self._offset = 0
        self._kept: list[str] | None = None if whole_text is None else []

    def feed(self, text: str) -> None:
        if self._kept is not None and self._at:
            self._kept.append(self._text[: self._at])
        self._offset += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def position(self) -> int:
        return self._offset + self._at

    @property
    def is_drained(self) -> bool:
        return self._at == len(self._text)

    @property
    def is_at_cut(self) -> bool:
        return self.is_cut and self.is_drained

    def keep(self) -> int:
        """Returns the position. Until `forget`, `seek` and `since` can go back as far as it."""
        self._kept = []
        return self.position

    def forget(self) -> None:
        self._kept = None

    def seek(self, position: int) -> None:
        if position < self._offset:
            assert self._kept is not None
            pieces = [self._text]
            while position < self._offset:
                pieces.append(self._kept.pop())
                self._offset -= len(pieces[-1])
            self._text = "".join(reversed(pieces))
        self._at = position - self._offset

    def since(self, position: int) -> str:
        end = self.position
        self.seek(position)
        return self.take(end - position)

    def take(self, chars: int) -> str:
        """Reads text that is known to have arrived."""
        self._at += chars
        return self._text[self._at - chars : self._at]

    def take_rest(self) -> str:
        return self.take(len(self._text) - self._at)

    def peek(self, chars: int = 1) -> Step[str]:
        """The next characters; fewer at the end."""
        while self._at + chars > len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + chars]

    def sees(self, literal: str) -> Step[bool]:
        """Whether `literal` is next. An empty one never is."""
        while (seen := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(seen):
                return False
            yield
        return bool(literal)

    def accept(self, literal: str) -> Step[bool]:
        if found := (yield from self.sees(literal)):
            self._at += len(literal)
        return found

    def match(self, pattern: regex.Pattern[str]) -> Step[regex.Match[str] | None]:
        """Reads what fits the pattern, or up to its group `next`. An empty match is none."""
        while not self.ended and len(self._text) - self._at < MAX_MATCH_CHARS:
            if not unfinished(pattern).match(self._text, self._at, partial=True):
                break
            yield
        found = pattern.match(self._text, self._at, self._at + MAX_MATCH_CHARS)
        if found is None or not found[0]:
            return None
        self._at = found.start("next") if "next" in pattern.groupindex else found.end()
        return found

    def span(self, run: re.Pattern[str], most: int = sys.maxsize >> 1) -> Step[str]:
        """Reads for as long as the characters fit `run`, which is a class and a star."""
        pieces: list[str] = []
        yield from self.pour(run, pieces.append, most)
        return "".join(pieces)

    def pour(self, run: re.Pattern[str], sink: Sink, most: int = sys.maxsize >> 1) -> Step[None]:
        """As `span`, but the text is given out as it comes."""
        while True:
            found = run.match(self._text, self._at, self._at + most)
            assert found is not None
            if piece := found[0]:
                self._at, most = found.end(), most - len(piece)
                sink(piece)
            if self._at < len(self._text) or self.ended or not most:
                return
            yield

    def pour_until(self, markers: Markers, sink: Sink) -> Step[bool]:
        """Gives out the text before the next marker. False if the text ends first."""
        while True:
            wanted = markers.whole if self.ended else markers.whole_or_begun
            found = wanted.search(self._text, self._at)
            if chars := (found.start() if found else len(self._text)) - self._at:
                sink(self.take(chars))
            if found and found[0] in markers.words:
                return True
            if self.ended:
                return False
            yield


def finish(steps: Step[T]) -> T:
    """The result of reading a text that is all there."""
    try:
        next(steps)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a reader waited for more of a text that had ended")
