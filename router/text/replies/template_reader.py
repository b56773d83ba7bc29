"""Reads a reply, as it streams, by a `response_template`. A call is given out once it is whole."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Literal

import regex

from router.text.replies.calls import Toolset
from router.text.replies.response_template import Field, Pattern, ResponseTemplate
from router.text.replies.scanner import SPACE, Scanner, Step, unfinished
from router.text.replies.template_calls import PATTERN_TIMEOUT_S, calls_in

Emit = Callable[[Literal["reasoning", "content", "call", "arguments"], str], None]
Match = regex.Match[str]

# What a pattern may look back at.
_CONTEXT_CHARS = 64
# Text that may begin a match is searched again with each token while it is this short. After that
# it is searched each time it has grown by a quarter, which keeps the time linear.
_SHORT_CHARS = 256
_REMEMBERED_TOKENS = 1 << 15
_MAX_TOKEN_CHARS = 16


class TemplateReader:
    def __init__(
        self, template: ResponseTemplate, tools: Toolset, emit: Emit, wants_more: Callable[[], bool]
    ) -> None:
        self._template = template
        self._tools = tools
        self._emit = emit
        self._wants_more = wants_more
        self._text = ""
        self._at = 0
        # While the prompt's own part of the reply is read, this much of `_text` is not given out.
        self._muted_chars = 0
        self._too_slow: set[Pattern] = set()
        self._kinds_begun: set[str] = set()
        self._enter(template.rest, None)

    def read(self, scanner: Scanner, prefill: str) -> Step[None]:
        self._text, self._muted_chars = prefill, len(prefill)
        arrived: list[str] = []
        arrived_chars = 0
        while self._wants_more():
            arrived.append(scanner.take_rest())
            arrived_chars += len(arrived[-1])
            held_chars = len(self._text) - self._at
            if scanner.ended or held_chars < _SHORT_CHARS or arrived_chars > held_chars // 4:
                dropped = max(0, self._at - _CONTEXT_CHARS)
                self._text = "".join([self._text[dropped:], *arrived])
                self._at, self._muted_chars = self._at - dropped, self._muted_chars - dropped
                arrived, arrived_chars = [], 0
                self._advance(scanner.ended)
            if scanner.ended:
                self._leave(None, is_cut=scanner.is_cut)
                return
            if self._wants_more():
                yield

    def shortcut(self) -> tuple[Literal["reasoning", "content"], Callable[[str], bool]] | None:
        """While text is only passed on: its kind, and a test for text that has to be searched."""
        field = self._field
        is_idle = self._has_text and self._at == len(self._text) and not any(self._held)
        if field is None or field.kind == "call" or not is_idle or self._template.looks_back:
            return None
        return field.kind, _may_match(tuple(wanted for wanted, _ in self._wanted()))

    def _advance(self, has_ended: bool) -> None:
        found: dict[Pattern, Match | None] = {}
        # A match of no characters is taken only once in each place, or there would be no progress.
        empty_matches: set[tuple[Pattern, int]] = set()
        while self._wants_more():
            matches = []
            for wanted, opened in self._wanted():
                if wanted not in found or ((old := found[wanted]) and old.start() < self._at):
                    found[wanted] = self._search(wanted, has_ended)
                if (match := found[wanted]) and (wanted, match.start()) not in empty_matches:
                    is_sure = has_ended or self._is_final(match)
                    matches.append(((match.start(), is_sure, -match.end()), match, opened))
            if not matches:
                self._pass_on(len(self._text))
                return
            (start, is_sure, _), match, opened = min(matches, key=lambda each: each[0])
            self._pass_on(start)
            if not is_sure:
                return
            if not match[0]:
                empty_matches.add((match.re, start))
            self._at = match.end()
            self._leave(None if opened else match)
            self._enter(opened or self._template.rest, match if opened else None)

    def _wanted(self) -> list[tuple[Pattern, Field | None]]:
        """Each pattern that matters now, and the field that it would open."""
        field = self._field
        closers = [(field.closer, None)] if field and field.closer else []
        if field is not self._template.rest:
            return [*closers]
        fields = [f for f in self._template.fields if f.kind != "call" or self._tools.schemas]
        return [*((each.opener, each) for each in fields if each.opener), *closers]

    def _search(self, wanted: Pattern, has_ended: bool) -> Match | None:
        if wanted in self._too_slow:
            return None
        text, at = self._text, self._at
        try:
            # A pattern that looks far ahead would otherwise do so from every character held.
            if not has_ended and (
                held := unfinished(wanted).match(text, at, partial=True, timeout=PATTERN_TIMEOUT_S)
            ):
                return held
            whole = wanted.search(text, at, timeout=PATTERN_TIMEOUT_S)
            if has_ended:
                return whole
            begun = unfinished(wanted).search(text, at, partial=True, timeout=PATTERN_TIMEOUT_S)
            return begun if begun and not (whole and whole.start() < begun.start()) else whole
        except TimeoutError:
            self._too_slow.add(wanted)
            return None

    def _is_final(self, match: Match) -> bool:
        """More text could extend a match at the end. `$` also matches before a last newline."""
        return not match.partial and match.end() < len(self._text) - self._text.endswith("\n")

    def _enter(self, field: Field | None, opener: Match | None) -> None:
        self._field = field
        self._opener = opener
        # A call's text, or the whitespace that is dropped if the field ends next.
        self._held: list[str] = []
        self._has_text = False

    def _pass_on(self, end: int) -> None:
        field, start, self._at = self._field, self._at, end
        if field is None:
            return
        if field.kind == "call":
            self._held.append(self._text[start:end])
            return
        text, strips = (
            self._text[max(start, self._muted_chars) : end],
            field.spec.content_args.strip,
        )
        self._has_text |= bool(self._text[start : max(0, min(end, self._muted_chars))].strip(SPACE))
        if strips and not self._has_text:
            text = text.lstrip(SPACE)
        if words := text.rstrip(SPACE) if strips else text:
            is_repeat = not self._has_text and field.kind in self._kinds_begun
            self._emit(
                field.kind, "".join([(field.spec.join or "") * is_repeat, *self._held, words])
            )
            self._held.clear()
            self._has_text = True
            self._kinds_begun.add(field.kind)
        self._held.append(text[len(words) :])

    def _leave(self, closer: Match | None, *, is_cut: bool = False) -> None:
        field = self._field
        if field is None or field.kind != "call" or self._at <= self._muted_chars:
            return
        body, ends = "".join(self._held), [self._opener, closer]
        captures = {
            k: v for end in ends if end for k, v in end.groupdict().items() if v is not None
        }
        calls = [] if is_cut else calls_in(body, captures, field.spec, self._tools)
        if not calls:
            self._emit("content", body.join(end[0] if end else "" for end in ends))
        for name, arguments in calls:
            if self._wants_more():
                self._emit("call", name)
                self._emit("arguments", arguments)


@cache
def _may_match(patterns: tuple[Pattern, ...]) -> Callable[[str], bool]:
    """The answer is remembered, since replies use the same tokens again and again."""

    @lru_cache(_REMEMBERED_TOKENS)
    def in_token(text: str) -> bool:
        found = [each.search(text) for each in patterns]
        found += [unfinished(each).search(text, partial=True) for each in patterns]
        return text[-1:] in SPACE or any(each.start() < len(text) for each in found if each)

    return lambda text: len(text) > _MAX_TOKEN_CHARS or in_token(text)
