"""The model's tokeniser and chat template."""

import asyncio
from pathlib import Path

from protocol.model import ModelLimits, load_tokenizer
from router.text.chat_template import ChatTemplate

# About 2 ms of tokenising; more would show as a gap in other streams.
_MAX_INLINE_CHARS = 2048


class Codec:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = load_tokenizer(folder)
        self.chat_template = ChatTemplate(folder)
        limits = ModelLimits.read(folder)
        self.vocab_size = limits.vocab_size
        # Some checkpoints name the token that ends a turn only in the tokeniser's files.
        named = self.tokenizer.token_to_id(self.chat_template.special_tokens.get("eos_token", ""))
        self.eos_token_ids = tuple(
            token
            for token in dict.fromkeys((*limits.eos_token_ids, named))
            if token is not None and token < self.vocab_size
        )
        self._longest_token_chars = max(map(len, self.tokenizer.get_vocab()))

    def least_tokens(self, text: str) -> int:
        """A lower bound that costs nothing, for refusing a huge text without tokenising it."""
        return len(text) // self._longest_token_chars

    async def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        def encode() -> list[int]:
            # Unlike `encode`, the batch call releases the GIL.
            batch = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return list(batch[0].ids)

        return encode() if len(text) <= _MAX_INLINE_CHARS else await asyncio.to_thread(encode)

    def token_text(self, token: int) -> str:
        return str(self.tokenizer.decode([token], skip_special_tokens=False))
