"""Turns tokens into text one at a time, giving the same text as decoding them all at once."""

from collections.abc import Sequence

from router.text.vocabulary import INCOMPLETE, Vocabulary

# SentencePiece decodes a run of byte tokens as a whole, and one bad byte spoils all of it. So a
# run is held until it ends, or is this long and valid.
_MAX_HELD_BYTES = 32
# A character is at most 4 bytes, so a longer run that ends incomplete is invalid, and says so.
_MAX_HELD_TOKENS = 64


class Detokenizer:
    """A token's text depends on those before it, so each is decoded after some context.

    The library's DecodeStream cannot flush held bytes, and raises on some invalid sequences.
    """

    __slots__ = (
        "_bytes",
        "_decode",
        "_given_chars",
        "_given_tokens",
        "_hidden",
        "_plain_texts",
        "_vocabulary",
        "_window",
    )

    def __init__(
        self, vocabulary: Vocabulary, hidden: frozenset[int], context: Sequence[int] = ()
    ) -> None:
        self._decode = vocabulary.tokenizer.decode
        self._bytes = vocabulary.byte_tokens
        self._hidden = hidden
        self._vocabulary = vocabulary
        self._plain_texts = vocabulary.plain_texts
        # Tokens whose text has been given out, then those whose text has not.
        self._window = [token for token in context if token not in hidden]
        given = ""
        while self._window and (given := self._decode(self._window, False)).startswith(INCOMPLETE):
            # The context starts inside a character.
            del self._window[0]
            given = ""
        self._given_tokens = len(self._window)
        self._given_chars = len(given)

    def push(self, token: int) -> str:
        """The text that this token completes; empty while a character lacks bytes."""
        if token in self._hidden:
            return ""
        window = self._window
        if self._given_chars and len(window) == self._given_tokens:
            # Nearly every token: a look-up in place of two decodings.
            plain = self._plain_texts.get(token) or self._vocabulary.plain_text(token)
            if plain is not None:
                self._window, self._given_tokens, self._given_chars = [token], 1, plain[1]
                return plain[0]
        window.append(token)
        held_tokens = len(window) - self._given_tokens
        if token in self._bytes and held_tokens < _MAX_HELD_BYTES:
            return ""
        text: str = self._decode(window, False)
        if text.endswith(INCOMPLETE) and held_tokens < _MAX_HELD_TOKENS:
            return ""
        fresh = text[self._given_chars :]
        if fresh:
            del window[: self._given_tokens]
            self._given_chars = len(self._decode(window, False))
        self._given_tokens = len(window)
        return fresh

    def flush(self) -> str:
        """What is still held, now that no token will complete it."""
        if len(self._window) == self._given_tokens:
            return ""
        return str(self._decode(self._window, False))[self._given_chars :]
