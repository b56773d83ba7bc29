"""Turns tokens into text one at a time, giving the same text as decoding them all at once."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A character is at most 4 bytes, so a longer run that ends incomplete is invalid, and says so.
_MAX_HELD_TOKENS = 64


class Detokenizer:
    """A token's text depends on those before it, so each is decoded after some context.

    The library's DecodeStream cannot flush held bytes, and raises on some invalid sequences.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        # Tokens whose text has been given out, then those whose text has not.
        self._window = list(context)
        self._given_tokens = len(self._window)
        self._given_chars = len(self._decode(self._window))

    def push(self, token: int) -> str:
        """The text that this token completes; empty while a character lacks bytes."""
        self._window.append(token)
        text: str = self._decode(self._window)
        held_tokens = len(self._window) - self._given_tokens
        if text.endswith(_INCOMPLETE) and held_tokens < _MAX_HELD_TOKENS:
            return ""
        fresh = text[self._given_chars :]
        if fresh:
            del self._window[: self._given_tokens]
            self._given_chars = len(self._decode(self._window))
        elif held_tokens == 1 and self._given_chars:
            # A special token. As context it would hide that there is text before it.
            self._window.pop()
        self._given_tokens = len(self._window)
        return fresh

    def flush(self) -> str:
        """What is still held, now that no token will complete it."""
        return str(self._decode(self._window))[self._given_chars :]
