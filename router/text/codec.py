"""The model's tokeniser and chat template. Calls block, and any thread may make them."""

from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer

from protocol.model import ModelLimits, ModelSource, load_tokenizer
from router.text.allowance import spend_on, stop_if_withdrawn
from router.text.chat_template import ChatTemplate, Conversation
from router.text.control_tokens import ControlTokens, TooManySpellings, has_separators
from router.text.message_fitter import MessageFitter
from router.text.prompt_cache import CacheScope, Prompt
from router.text.split_points import ANCHOR, SplitPoints
from router.text.vocabulary import Vocabulary

# Tokenising takes a hundred times the text's memory. So a text that has more than this for each
# token allowed, twice what prose has, is first counted a slice at a time.
_LIKELY_CHARS_PER_TOKEN = 8
_SLICE_CHARS = 1 << 17
# What cutting a word in two may add to a count.
_TOKENS_PER_CUT = 16
# The cache keeps parts of about this size. Each costs a look-up, and one is tokenised again.
_PART_CHARS = 512
# Parts are tokenised about this much at a time, which bounds a call's memory.
_CHARS_AT_ONCE = 1 << 15
# Counting tokens is not enough: megabytes of spaces are few tokens, and cannot be cut into parts.
# So a text may have this many bytes for each token allowed, four times what prose has.
_MAX_BYTES_PER_TOKEN = 16
_LEAST_MAX_TEXT_BYTES = 4 << 20
_MAX_CHAR_BYTES = 4


class TooManyTokens(Exception):
    """A text is so far above its limit that it was not tokenised to the end."""

    def __init__(self, least_tokens: int) -> None:
        self.least_tokens = least_tokens


class TooMuchText(Exception):
    """A text has so many bytes that none of it was tokenised."""

    def __init__(self, text_bytes: int, limit_bytes: int) -> None:
        super().__init__(
            f"the prompt has {text_bytes:,} bytes of text, above the limit of {limit_bytes:,}"
        )


class Codec:
    def __init__(
        self,
        folder: Path,
        part_chars: int = _PART_CHARS,
        *,
        tokenizer_folder: Path | None = None,
        chat_template: str | None = None,
    ) -> None:
        """The last two replace the model's own tokeniser and the source of its template."""
        self.tokenizer = load_tokenizer(tokenizer_folder or folder)
        self.chat_template = ChatTemplate(tokenizer_folder or folder, chat_template)
        if tokenizer_folder not in (None, folder) and not self.chat_template.source:
            self.chat_template = ChatTemplate(folder)
        self.message_fitter = MessageFitter(self.chat_template)
        limits = ModelLimits.read(folder)
        self.vocabulary = Vocabulary(self.tokenizer, limits.vocab_size)
        # Some checkpoints name the token that ends a turn only in the tokeniser's files.
        named = self.tokenizer.token_to_id(self.chat_template.special_tokens.get("eos_token", ""))
        self.eos_token_ids = tuple(
            token
            for token in dict.fromkeys((*limits.eos_token_ids, named))
            if token is not None and token < limits.vocab_size
        )
        self._control_tokens = ControlTokens(
            self.tokenizer, self.chat_template.source, self.message_fitter.sample_prompt()
        )
        self.split_points = SplitPoints(self.tokenizer)
        self._part_chars = part_chars
        self._anchor_tokens = len(_encode(self.tokenizer, [ANCHOR])[0])
        self._special_ends = _special_ends(self.tokenizer)

    @classmethod
    def of(cls, model: ModelSource, chat_template: str | None = None) -> Self:
        """Blocks while missing files download."""
        folder = model.tokenizer_folder()
        return cls(model.folder(), tokenizer_folder=folder, chat_template=chat_template)

    def encode(
        self,
        text: str,
        limit_tokens: int,
        scope: CacheScope | None = None,
        *,
        add_special_tokens: bool,
    ) -> Prompt:
        """A raw prompt, in which a control token's spelling is that token."""
        self._refuse_huge(self.tokenizer, text, limit_tokens)
        return self._encode(self.tokenizer, text, scope, add_special_tokens)

    def encode_chat(
        self, conversation: Conversation, limit_tokens: int, scope: CacheScope | None = None
    ) -> tuple[Prompt, str]:
        """The prompt's tokens and text. Only the template can write a control token."""
        try:
            disarmed = self._control_tokens.disarm(conversation, limit_tokens)
        except TooManySpellings:
            raise TooManyTokens(limit_tokens + 1) from None
        text = self.chat_template.render(disarmed or conversation)
        is_guarded = disarmed or has_separators(text)
        tokenizer = self._control_tokens.tokenizer if is_guarded else self.tokenizer
        self._refuse_huge(tokenizer, text, limit_tokens)
        # The template has written whatever special tokens the model expects.
        return self._encode(tokenizer, text, scope, add_special_tokens=False), text

    def _encode(
        self, tokenizer: Tokenizer, text: str, scope: CacheScope | None, add_special_tokens: bool
    ) -> Prompt:
        ends = self._special_ends if add_special_tokens else ([], [])
        is_cut = scope is not None or len(text) > _SLICE_CHARS
        parts = self.split_points.split(text, self._part_chars) if is_cut else [text]
        if ends is None or len(parts) == 1:
            spend_on([text])
            return Prompt(array("I", _encode(tokenizer, [text], add_special_tokens)[0]), [])

        def encode_from(first: int) -> list["array[int]"]:
            texts = [ANCHOR + parts[at] if at else parts[0] for at in range(first, len(parts))]
            spend_on(texts)
            encoded: list[array[int]] = []
            for batch in _batches(texts):
                for ids in _encode(tokenizer, batch):
                    is_anchored = first or encoded
                    own = ids[self._anchor_tokens :] if is_anchored else ends[0] + ids
                    encoded.append(array("I", own))
            encoded[-1].extend(ends[1])
            return encoded

        if scope is None:
            return Prompt(array("I", b"".join(encode_from(0))), [])
        way = (tokenizer is self.tokenizer, *ends[0])
        return scope.assemble(parts, way, encode_from)

    def _refuse_huge(self, tokenizer: Tokenizer, text: str, limit_tokens: int) -> None:
        limit_bytes = max(_LEAST_MAX_TEXT_BYTES, limit_tokens * _MAX_BYTES_PER_TOKEN)
        if len(text) * _MAX_CHAR_BYTES > limit_bytes and (size := len(text.encode())) > limit_bytes:
            raise TooMuchText(size, limit_bytes)
        if len(text) <= max(_SLICE_CHARS, limit_tokens * _LIKELY_CHARS_PER_TOKEN):
            return
        least_tokens = 0
        for start in range(0, len(text), _SLICE_CHARS):
            part = text[start : start + _SLICE_CHARS]
            # A tokeniser may give one token, or none, for any amount of what it does not know.
            floor = len(part) // self.vocabulary.longest_token_chars
            counted = len(_encode(tokenizer, [part])[0])
            least_tokens += max(counted, floor) - _TOKENS_PER_CUT
            if least_tokens > limit_tokens:
                raise TooManyTokens(least_tokens)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = chars = 0
    for end, text in enumerate(texts, 1):
        chars += len(text)
        if chars >= _CHARS_AT_ONCE or end == len(texts):
            yield texts[start:end]
            start, chars = end, 0


def _encode(
    tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool = False
) -> list[list[int]]:
    stop_if_withdrawn()
    # Unlike `encode`, the batch call releases the GIL.
    batch = tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [each.ids for each in batch]


def _special_ends(tokenizer: Tokenizer) -> tuple[list[int], list[int]] | None:
    """What `add_special_tokens` puts before and after a text; None if it does more than that."""
    plain, whole = _encode(tokenizer, [ANCHOR])[0], tokenizer.encode(ANCHOR)
    own = [at for at, is_added in enumerate(whole.special_tokens_mask) if not is_added]
    if not own or whole.ids[own[0] : own[-1] + 1] != plain:
        return None
    return whole.ids[: own[0]], whole.ids[own[-1] + 1 :]
