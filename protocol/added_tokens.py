"""The tokens that a model's tokenizer_config.json adds to its tokeniser."""

from collections.abc import Iterator
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, processors

from protocol.errors import SetupError

# In the order in which transformers adds them, which decides the ids of new ones.
_NAMED = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_MOST_UNUSED_IDS = 1 << 16


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def as_added(self) -> AddedToken:
        normalized = not self.special if self.normalized is None else self.normalized
        options: dict[str, Any] = msgspec.structs.asdict(self) | {"normalized": normalized}
        return AddedToken(**options)


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[int, _Token] | None = None


def add_configured_tokens(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Fine-tunes often add their turn markers to that file alone, and transformers reads both."""
    try:
        stated = msgspec.convert(config, _Config, str_keys=True).added_tokens_decoder or {}
    except msgspec.ValidationError as error:
        raise SetupError(f"the model's tokenizer_config.json is invalid: {error}") from None
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    missing = {at: token for at, token in sorted(stated.items()) if token.content not in known}
    # The library gives a new token the next free id, so unused ids need tokens too.
    next_id = tokenizer.get_vocab_size() if missing else 0
    if max(missing, default=0) - next_id > len(missing) + _MOST_UNUSED_IDS:
        raise SetupError(
            f"the model's tokenizer_config.json adds a token with the id {max(missing)}, "
            f"but its tokeniser has only {next_id} tokens"
        )
    tokens = []
    for token_id, token in missing.items():
        if tokenizer.token_to_id(token.content) is None:
            if token_id < next_id:
                # The tokeniser's own file gives this id to another token, and that file decides.
                continue
            tokens += [_special(f"<|reserved_token_{at}|>") for at in range(next_id, token_id)]
            next_id = token_id + 1
        tokens.append(token.as_added())
    known.update(token.content for token in stated.values())
    tokens += [_special(text) for text in _special_texts(config) if text not in known]
    if tokens:
        tokenizer.add_tokens(tokens)


def start_texts_with_bos(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """For a tokeniser whose own file cannot say that a raw prompt starts with that token."""
    for bos in _special_texts({"bos_token": config.get("bos_token")}):
        first = {"id": "bos", "ids": [tokenizer.token_to_id(bos)], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[first])


def _special_texts(config: dict[str, Any]) -> Iterator[str]:
    tokens = [config.get(f"{name}_token") for name in _NAMED]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := config.get(key), list | dict):
            tokens += listed.values() if isinstance(listed, dict) else listed
    for token in tokens:
        text = token.get("content") if isinstance(token, dict) else token
        if text and isinstance(text, str):
            yield text


def _special(text: str) -> AddedToken:
    return AddedToken(text, special=True, normalized=False)
