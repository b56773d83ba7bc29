"""What each of a model's tokens spells."""

from tokenizers import Tokenizer

from router.text.steps import Step, steps_of

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)).difference(visible))
    return {chr(b): b for b in visible} | {chr(0x100 + at): b for at, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


def _concatenates(decoder: list[Step]) -> bool:
    """Whether it decodes token by token, but for the start of a text and a character's bytes."""

    def is_local(step: Step) -> bool:
        match step["type"]:
            case "Replace":
                return len(step["pattern"].get("String", "")) == 1
            case "Strip":
                return bool(step["start"] <= 1 and not step["stop"])
        return step["type"] in ("ByteLevel", "ByteFallback", "Fuse", "Metaspace")

    return all(map(is_local, decoder))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size
        ids = tokenizer.get_vocab()
        self.longest_token_chars = max(map(len, ids))
        # Many models have more rows than their tokeniser has tokens.
        self.unnamed = frozenset(range(size)).difference(ids.values())
        # A few have fewer, and then not every text can be served.
        self.has_tokens_beyond = max(*ids.values(), *tokenizer.encode("").ids, 0) >= size
        added = tokenizer.get_added_tokens_decoder()
        self.hidden = self.unnamed.union(token for token in added if added[token].special)
        # SentencePiece's way to spell what its pieces cannot.
        self.byte_tokens: dict[int, int] = {
            ids[name]: byte for byte in range(0x100) if (name := f"<0x{byte:02X}>") in ids
        }
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_chars = len(self.decode(self._anchor))
        self._spellings: dict[int, tuple[str, bytes]] = {}
        self._is_concatenative = _concatenates(list(steps_of(tokenizer.decoder)))
        # As far as `plain_text` has been asked.
        self.plain_texts: dict[int, tuple[str, int] | None] = {}

    def decode(self, tokens: list[int], *, skip_special: bool = False) -> str:
        # Unlike `decode`, the batch call releases the GIL.
        return str(self.tokenizer.decode_batch([tokens], skip_special)[0])

    def spelling(self, token: int) -> tuple[str, bytes]:
        """A token's text and bytes. Part of a character reads as OpenAI's does, `bytes:\\xe2`."""
        if (spelling := self._spellings.get(token)) is None:
            spelling = self._spellings[token] = self._spell(token)
        return spelling

    def plain_text(self, token: int) -> tuple[str, int] | None:
        """What a token adds to any text of whole characters, and its length at a text's start.

        None if that depends on the tokens around it.
        """
        if token not in self.plain_texts:
            text, alone = (
                self.decode([*self._anchor, token])[self._anchor_chars :],
                self.decode([token]),
            )
            is_whole = token not in self.byte_tokens and INCOMPLETE not in text
            is_plain = self._is_concatenative and is_whole and alone
            self.plain_texts[token] = (text, len(alone)) if is_plain else None
        return self.plain_texts[token]

    def _spell(self, token: int) -> tuple[str, bytes]:
        # After another token, because decoders drop the space that starts a text.
        text = self.decode([*self._anchor, token])[self._anchor_chars :]
        if INCOMPLETE not in text:
            return text, text.encode()
        name = self.tokenizer.id_to_token(token) or ""
        if token in self.byte_tokens:
            data = bytes([self.byte_tokens[token]])
        elif all(char in _ALPHABET for char in name):
            data = bytes(_ALPHABET[char] for char in name)
        else:
            data = text.encode()
        if data == text.encode():
            return text, data
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
