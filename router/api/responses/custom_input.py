"""A custom tool's free text, which the model writes as the one argument of a function."""

import json
import re

from protocol.errors import RequestError
from router.generation.options import Json
from router.text.bounded_json import JsonGauge, parse_embedded

_KEY = "input"
INPUT_SCHEMA: Json = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "The tool's whole input, as raw text"}},
    "required": [_KEY],
}
_OPENING = re.compile(rf'\s*\{{\s*"{_KEY}"\s*:\s*"')
_MAX_OPENING_CHARS = 64
# The longest run that can be decoded on its own: no escape or surrogate pair is cut in two.
_WHOLE_CHARS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
_MAX_ESCAPE_CHARS = len(r"\ud83d\ude00")


def as_arguments(text: str) -> Json:
    return {_KEY: text}


class CustomInput:
    """Takes the text out of `{"input": "..."}` as the arguments arrive."""

    def __init__(self) -> None:
        self._held = ""
        self._is_open = self._is_closed = False

    def push(self, arguments: str) -> str:
        if self._is_closed:
            return ""
        self._held += arguments
        if not self._is_open:
            if not (opening := _OPENING.match(self._held, 0, _MAX_OPENING_CHARS)):
                return ""
            self._is_open, self._held = True, self._held[opening.end() :]
        return self._decode(least_held_chars=_MAX_ESCAPE_CHARS)

    def flush(self) -> str:
        """Arguments of any other shape are passed on as they are, for the tool to judge."""
        if self._is_open:
            return self._decode(least_held_chars=1)
        try:
            text = (parse_embedded(self._held, JsonGauge()) or {}).get(_KEY)
        except RequestError:
            text = None
        return text if isinstance(text, str) else self._held

    def _decode(self, least_held_chars: int) -> str:
        """A backslash with that much held from it on begins no escape, and so stands for itself."""
        held, at, texts = self._held, 0, []
        while True:
            run = _WHOLE_CHARS.match(held, at)
            assert run is not None
            # Not strict, because models write line breaks into strings.
            texts.append(json.loads(f'"{run[0]}"', strict=False))
            at = run.end()
            self._is_closed |= held.startswith('"', at)
            if self._is_closed or len(held) - at < least_held_chars:
                self._held = "" if self._is_closed else held[at:]
                return "".join(texts)
            texts.append("\\")
            at += 1
