"""Finds the ids of a reply's tokens through a server's /tokenize."""

from collections.abc import Iterator

from cluster.tools.verify.connection import Refused
from cluster.tools.verify.endpoint import Endpoint
from cluster.tools.verify.scores import bytes_of

# SentencePiece puts a space before a text, so a token from mid-word is found only after another.
_ANCHORS = ("\n", "a")


class TokenIds:
    """Token by token, as a model may write a text in other tokens than its tokeniser would."""

    def __init__(self, server: Endpoint) -> None:
        self._server = server
        self._known: dict[str, list[int]] = {}

    async def of(self, tokens: list[str]) -> list[int]:
        """Up to the first token whose id cannot be confirmed."""
        ids: list[int] = []
        for text, count in _whole_characters(tokens):
            if text not in self._known:
                self._known[text] = await self._find(text)
            if len(self._known[text]) != count:
                break
            ids += self._known[text]
        return ids

    async def _find(self, text: str) -> list[int]:
        found: list[list[int]] = []
        for anchor in _ANCHORS:
            try:
                before, ids = [await self._server.encode(each) for each in (anchor, anchor + text)]
                if ids[: len(before)] == before:
                    spelled = await self._server.decode(ids)
                    if spelled == await self._server.decode(before) + text:
                        found.append(ids[len(before) :])
            except Refused:
                continue
            if found and len(found[-1]) == 1:
                break
        return min(found, key=len, default=[])


def _whole_characters(tokens: list[str]) -> Iterator[tuple[str, int]]:
    """The shortest runs of tokens that are text, and how many tokens each has."""
    data, count = b"", 0
    for token in tokens:
        data, count = data + bytes_of(token), count + 1
        try:
            text = data.decode()
        except UnicodeDecodeError:
            continue
        yield text, count
        data, count = b"", 0
