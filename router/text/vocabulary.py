"""What each of a model's tokens spells."""

from tokenizers import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)).difference(visible))
    return {chr(b): b for b in visible} | {chr(0x100 + at): b for at, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size
        ids = tokenizer.get_vocab()
        self.longest_token_chars = max(map(len, ids))
        # Many models have more rows than their tokeniser has tokens.
        self.unnamed = frozenset(range(size)).difference(ids.values())
        added = tokenizer.get_added_tokens_decoder()
        self.hidden = self.unnamed.union(token for token in added if added[token].special)
        # SentencePiece's way to spell what its pieces cannot.
        self.byte_tokens: dict[int, int] = {
            ids[name]: byte for byte in range(0x100) if (name := f"<0x{byte:02X}>") in ids
        }
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_chars = len(self.decode(self._anchor))
        self._spellings: dict[int, tuple[str, bytes]] = {}

    def decode(self, tokens: list[int], *, skip_special: bool = False) -> str:
        # Unlike `decode`, the batch call releases the GIL.
        return str(self.tokenizer.decode_batch([tokens], skip_special)[0])

    def spelling(self, token: int) -> tuple[str, bytes]:
        """A token's text and bytes. Part of a character reads as OpenAI's does, `bytes:\\xe2`."""
        if (spelling := self._spellings.get(token)) is None:
            spelling = self._spellings[token] = self._spell(token)
        return spelling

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
