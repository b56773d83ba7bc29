"""Builds a grammar in the Lark dialect of llguidance."""

import re
from collections.abc import Mapping

import msgspec

from router.text.dialects import ThoughtFormat
from router.text.replies.patterns import FIELD, filled

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,4}/"
_FIELDS = {
    "$id": "/[0-9A-Za-z]{1,16}/",
    "$key": "/[0-9A-Za-z_.-]{1,64}/",
    "$type": "/[a-z]{1,8}/",
    "$is_string": "/true|false/",
}


def string(text: str) -> str:
    return msgspec.json.encode(text).decode()


def text_without(*words: str) -> str:
    listed = " | ".join(string(word) for word in words if word)
    return f"({ANY_TEXT} & ~({ANY_TEXT} ({listed}) {ANY_TEXT}))"


class Lark:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        """A marker that is a token of its own is written as that token."""
        self.size_chars = 0
        self._tokens = marker_tokens
        longest_first = sorted(marker_tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        rules = (f"{name}{mode}: {body}" for (body, mode), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, *choices: str) -> str:
        return self._define("rule", " | ".join(dict.fromkeys(choices)))

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def json(self, schema_text: str) -> str:
        return self.rule(f"%json {schema_text}")

    def spelled(self, spelling: str) -> str:
        """A format's spelling, with its tokens and its fields."""
        items = []
        for at, piece in enumerate(self._token.split(filled(spelling))):
            if at % 2:
                items.append(f"<[{self._tokens[piece]}]>")
            else:
                items += [_FIELDS.get(each) or string(each) for each in FIELD.split(piece) if each]
        return " ".join(items)

    def split_at_token(self, spelling: str) -> tuple[str, str]:
        """The text before the first marker that is a token, and the rest."""
        lead = self._token.split(spelling, maxsplit=1)[0]
        return lead, spelling[len(lead) :]

    def lazily_up_to(self, text: str, marker: str) -> str:
        """`text`, up to the first place where ordinary tokens spell the marker."""
        return self._define("rule", f"{self.terminal(text)} {string(marker)}", "[lazy]")

    def up_to(self, text: str, marker: str) -> str:
        """`text` and then the marker."""
        lead, rest = self.split_at_token(marker)
        if not rest:
            return self.lazily_up_to(text, marker)
        # The lexer never gives text back, so what precedes the token must be in the same terminal.
        first = self.terminal(f"{text} {string(lead)}") if lead else f"{self.terminal(text)}?"
        return f"{first} {self.spelled(rest)}"

    def thought(self, form: ThoughtFormat, *, is_open: bool) -> str:
        opener = "" if is_open else self.spelled(form.opener)
        closer = self.up_to(ANY_TEXT, form.closer)
        return self.rule(f"{opener} {closer} {self.spelled(form.next_message)}")

    def before_answer(self, form: ThoughtFormat | None, *, is_open: bool) -> str:
        """The model may reason freely first."""
        if form is None:
            return ""
        thought = self.thought(form, is_open=is_open)
        if form.next_message:
            return thought if is_open else f"{thought}?"
        return f"{thought} {SPACE}?" if is_open else f"{SPACE}? ({thought} {SPACE}?)?"

    def _define(self, prefix: str, body: str, mode: str = "") -> str:
        if (body, mode) not in self._names:
            self._names[body, mode] = f"{prefix}_{len(self._names)}"
            self.size_chars += len(body)
        return self._names[body, mode]
