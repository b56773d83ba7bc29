"""The model's tokeniser and chat template. Calls block, and any thread may make them."""

from pathlib import Path

from tokenizers import Tokenizer

from protocol.model import ModelLimits, load_tokenizer
from router.text.chat_template import ChatTemplate, Conversation
from router.text.control_tokens import ControlTokens, TooManySpellings
from router.text.vocabulary import Vocabulary

# Tokenising takes a hundred times the text's memory. So a text that has more than this for each
# token allowed, twice what prose has, is first counted a slice at a time.
_LIKELY_CHARS_PER_TOKEN = 8
_SLICE_CHARS = 1 << 17
# What cutting a word in two may add to a count.
_TOKENS_PER_CUT = 16


class TooManyTokens(Exception):
    """A text is so far above its limit that it was not tokenised to the end."""

    def __init__(self, least_tokens: int) -> None:
        self.least_tokens = least_tokens


class Codec:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = load_tokenizer(folder)
        self.chat_template = ChatTemplate(folder)
        limits = ModelLimits.read(folder)
        self.vocabulary = Vocabulary(self.tokenizer, limits.vocab_size)
        # Some checkpoints name the token that ends a turn only in the tokeniser's files.
        named = self.tokenizer.token_to_id(self.chat_template.special_tokens.get("eos_token", ""))
        self.eos_token_ids = tuple(
            token
            for token in dict.fromkeys((*limits.eos_token_ids, named))
            if token is not None and token < limits.vocab_size
        )
        self._control_tokens = ControlTokens(self.tokenizer, self.chat_template.source)

    def encode(self, text: str, limit_tokens: int, *, add_special_tokens: bool) -> list[int]:
        """A raw prompt, in which a control token's spelling is that token."""
        self._refuse_huge(self.tokenizer, text, limit_tokens)
        return _encode(self.tokenizer, text, add_special_tokens)

    def encode_chat(self, conversation: Conversation, limit_tokens: int) -> tuple[list[int], str]:
        """The prompt's tokens and text. Only the template can write a control token."""
        try:
            disarmed = self._control_tokens.disarm(conversation, limit_tokens)
        except TooManySpellings:
            raise TooManyTokens(limit_tokens + 1) from None
        tokenizer = self._control_tokens.tokenizer if disarmed else self.tokenizer
        text = self.chat_template.render(disarmed or conversation)
        self._refuse_huge(tokenizer, text, limit_tokens)
        # The template has written whatever special tokens the model expects.
        return _encode(tokenizer, text, add_special_tokens=False), text

    def _refuse_huge(self, tokenizer: Tokenizer, text: str, limit_tokens: int) -> None:
        if len(text) <= max(_SLICE_CHARS, limit_tokens * _LIKELY_CHARS_PER_TOKEN):
            return
        least_tokens = 0
        for start in range(0, len(text), _SLICE_CHARS):
            part = text[start : start + _SLICE_CHARS]
            # A tokeniser may give one token, or none, for any amount of what it does not know.
            floor = len(part) // self.vocabulary.longest_token_chars
            counted = len(_encode(tokenizer, part, add_special_tokens=False))
            least_tokens += max(counted, floor) - _TOKENS_PER_CUT
            if least_tokens > limit_tokens:
                raise TooManyTokens(least_tokens)


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL.
    batch = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = batch[0].ids
    return ids
