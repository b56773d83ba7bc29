"""One reply's place in its grammar."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from protocol.worker_pb2 import WorkOrder

# Bit `t % 8` of byte `t // 8` is set if token `t` is allowed.
Mask = NDArray[np.uint8]
# How llguidance marks a special token that a grammar names.
_NAMED_TOKEN_MARK = b"\xff"


class SpecialTokens:
    """Where a tokeniser's special tokens are in a mask."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        flags = [tokenizer.is_special_token(token) for token in range(tokenizer.vocab_size)]
        packed = np.packbits(flags, bitorder="little")
        self._places = packed.nonzero()[0]
        self._bits = int.from_bytes(packed[self._places].tobytes())

    def any_in(self, mask: Mask) -> bool:
        """It reads a few bytes. A pass over the whole mask would give up the GIL for each row."""
        return bool(int.from_bytes(mask[self._places].tobytes()) & self._bits)


class Guide:
    """Its state follows from the reply's tokens alone, so any worker can rebuild it."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, special: SpecialTokens, order: WorkOrder
    ) -> None:
        self.matcher = matcher
        # llguidance writes whole 32-bit words.
        self.mask_words = -(-tokenizer.vocab_size // 32)
        # Why the reply cannot go on, in words for its client.
        self.fault: str | None = None
        # How far its masks are over their allowance of time, and whether to time the next.
        self.overrun_s = 0.0
        self.is_suspect = False
        self._tokenizer = tokenizer
        self._special = special
        self._vocab_size = tokenizer.vocab_size
        self._eos_token = tokenizer.eos_token
        # An order that nothing stops repeats the end-of-sequence token up to its limit.
        self._end_tokens = frozenset(order.sampling.stop_token_ids or [self._eos_token])
        self._followed = order.prompt_tokens
        self._has_ended = False

    def follow(self, tokens: Sequence[int], end: int | None = None) -> None:
        """Take in those of the order's tokens before `end` that are new."""
        for token in tokens[self._followed : end]:
            if self.advance(self._followed, token) and not self.matcher.consume_token(token):
                self.note_mismatch()

    def advance(self, position: int, token: int) -> bool:
        """Move past the token at `position`. Returns whether `matcher` has yet to consume it."""
        if position < self._followed:
            return False
        self._followed += 1
        if token in self._end_tokens and not self._has_ended:
            self._has_ended = self.matcher.is_accepting()
        return not (self._has_ended or self.fault)

    def note_mismatch(self) -> None:
        self.fault = "the reply so far does not match the grammar"

    def settle(self, mask: Mask, banned_tokens: Sequence[int], vocab_size: int) -> None:
        """Turn the matcher's mask into the order's, in place: say how the reply may end."""
        if self.matcher.is_error():
            dead_end = self.matcher.get_error().startswith("NoExtension")
            cause = "allows no next token" if dead_end else "is too complex to follow"
            self.fault = self.fault or f"the grammar {cause}"
            return
        if self._has_ended:
            mask[:] = 0
        if self._has_ended or self.matcher.is_accepting():
            _forbid(mask, self._eos_token)
            for token in self._end_tokens:
                _allow(mask, token)
        elif self._special.any_in(mask) and np.count_nonzero(mask) == 1:
            self._keep_text_as_text(mask)
        if vocab_size < self._vocab_size:
            # The tokeniser has tokens that the model lacks.
            mask[vocab_size // 8 : vocab_size // 8 + 1] &= (1 << vocab_size % 8) - 1
            mask[vocab_size // 8 + 1 :] = 0
            if not np.count_nonzero(mask):  # It is many times quicker than `any`.
                self.fault = "the grammar allows no token that the model has"
        if banned_tokens:
            narrowed = mask.copy()
            for token in banned_tokens:
                _forbid(narrowed, token)
            # min_tokens cannot hold back a grammar that has nothing more to say.
            if np.count_nonzero(narrowed):
                mask[:] = narrowed

    def _keep_text_as_text(self, mask: Mask) -> None:
        """Where the only possible text spells a special token, llguidance asks for that token."""
        byte = int(mask.argmax())
        token = 8 * byte + int(mask[byte]).bit_length() - 1
        if not self._tokenizer.is_special_token(token):
            return
        forced = self.matcher.compute_ff_bytes()
        if forced and not forced.startswith(_NAMED_TOKEN_MARK):
            mask[byte] = 0
            _allow(mask, self._tokenizer.greedy_tokenize(forced.decode(errors="replace")[0])[0])


def _allow(mask: Mask, token: int) -> None:
    mask[token // 8] |= 1 << token % 8


def _forbid(mask: Mask, token: int) -> None:
    mask[token // 8] &= 0xFF ^ 1 << token % 8
