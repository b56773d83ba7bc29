"""Cuts streamed text at the first stop string, however the text is divided."""

from collections.abc import Sequence
from functools import partial


class StopStrings:
    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        # For each stop, where in the held text it may still begin, so that none is read twice.
        self._starts = [0] * len(stops)
        self.matched = False
        # The stop string that was matched.
        self.match: str | None = None

    def push(self, text: str) -> str:
        """The text that can no longer be part of a stop string. Not to be called once matched."""
        text = self._held + text
        # The one that is complete first wins, as it would if text came a character at a time.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.matched, self._held = True, ""
            end, start = min(matches)
            self.match = text[start:end]
            return text[: end if self._keep_match else start]
        starts = list(map(partial(possible_start, text), self._stops, self._starts))
        safe_chars = min(starts)
        self._starts = [start - safe_chars for start in starts]
        self._held = text[safe_chars:]
        return text[:safe_chars]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def possible_start(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest end of `text` that begins `stop` starts; its length if there is none."""
    at = max(earliest, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
