"""Finds the places where a text can be cut and tokenised in parts, with the ids of the whole.

A seam lies between a letter and a space, a line break or a full-width stop. It holds if each step
of the tokeniser looks only at what is near, and no token can span it. A tokeniser with a step that
is not known here has no split points, and its texts stay whole.
"""

import re
from itertools import product

from tokenizers import Tokenizer, models

from router.text.steps import Step, steps_of

# Stands for what went before a split point, as tokenisers treat the start of a text specially.
ANCHOR = "a"
# Letters that Unicode's composed forms leave as they are: Latin, Greek, Cyrillic, Hebrew, Arabic,
# kana, Han and Hangul.
_LETTER_RANGES = [
    (0x41, 0x5A),
    (0x61, 0x7A),
    (0x3B1, 0x3C9),
    (0x410, 0x44F),
    (0x5D0, 0x5EA),
    (0x621, 0x63A),
    (0x641, 0x64A),
    (0x3041, 0x3096),
    (0x30A1, 0x30FA),
    (0x4E00, 0x9FA5),
    (0xAC00, 0xD7A3),
]
_LETTER = "[" + "".join(f"{chr(first)}-{chr(last)}" for first, last in _LETTER_RANGES) + "]"
_STOPS = " \n\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC FULL STOP}"
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
# Anchors and look-behinds, by which a match would depend on where the text begins or ends.
_FAR_SIGHTED = re.compile(r"\(\?<|(?<![\[{])\^|(?<!\\)\$|\\[AbBGKzZ]")


class SplitPoints:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.stops = _safe_stops(tokenizer)
        self._pattern = re.compile(f"{_LETTER}(?=[{self.stops}])" if self.stops else "(?!)")

    def split(self, text: str, least_chars: int) -> list[str]:
        """All parts but the last have that many characters. Texts that begin alike split alike."""
        parts, start, search = [], 0, self._pattern.search
        while found := search(text, start + least_chars - 1):
            parts.append(text[start : (start := found.end())])
        parts.append(text[start:])
        return parts


def _safe_stops(tokenizer: Tokenizer) -> str:
    normalizing = list(steps_of(tokenizer.normalizer))
    splitting = list(steps_of(tokenizer.pre_tokenizer))
    if not (all(map(_normalizes_locally, normalizing)) and all(map(_splits_locally, splitting))):
        return ""
    if getattr(tokenizer.model, "dropout", None):
        return ""
    pieces = _merged_pieces(tokenizer, splitting)

    def is_safe(stop: str) -> bool:
        if _is_spanned_by_added_token(tokenizer, stop):
            return False
        if _always_ends_a_word(tokenizer, stop):
            return True
        return pieces is not None and not re.search(_spanning(tokenizer, stop), pieces)

    return "".join(filter(is_safe, _STOPS))


def _normalizes_locally(step: Step) -> bool:
    if step["type"] == "Replace":
        return bool(step["pattern"] == {"String": " "} and step["content"] == _SPACE_MARK)
    return step["type"] in ("NFC", "NFKC", "Lowercase", "Prepend")


def _splits_locally(step: Step) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["replacement"] == _SPACE_MARK)
    if step["type"] != "Split":
        return step["type"] in ("ByteLevel", "Digits", "Whitespace", "WhitespaceSplit")
    if (regex := step["pattern"].get("Regex")) is None:
        return step["pattern"]["String"] == " " and not step["invert"]
    keeps_matches = step["behavior"] == ("Removed" if step["invert"] else "Isolated")
    return keeps_matches and not _FAR_SIGHTED.search(regex)


def _normalized(tokenizer: Tokenizer, text: str) -> str:
    return str(tokenizer.normalizer.normalize_str(text)) if tokenizer.normalizer else text


def _spanning(tokenizer: Tokenizer, stop: str) -> str:
    """A pattern for a letter and that stop, in any of the forms that the stop takes."""
    forms = stop + _normalized(tokenizer, ANCHOR + stop)[-1] + (_SPACE_MARK if stop == " " else "")
    return f"{_LETTER}[{re.escape(forms)}]"


def _is_spanned_by_added_token(tokenizer: Tokenizer, stop: str) -> bool:
    spanning = re.compile(_spanning(tokenizer, stop))
    for token in tokenizer.get_added_tokens_decoder().values():
        # `rstrip` has it take in the whitespace that follows.
        ending = stop if token.rstrip else ""
        for content in (token.content, _normalized(tokenizer, token.content)):
            if spanning.search(content + ending):
                return True
    return False


def _always_ends_a_word(tokenizer: Tokenizer, stop: str) -> bool:
    """Models see one word at a time. Patterns treat a script's letters alike, so a few will do."""
    if tokenizer.pre_tokenizer is None:
        return False
    letters = [chr(code) for each in _LETTER_RANGES for code in each] + ["s", "of"]
    for lead, letter, rest in product(("", "I ", "'"), letters, ("", "the", "A", "1", stop)):
        split_point = len(_normalized(tokenizer, lead + letter))
        text = _normalized(tokenizer, lead + letter + stop + rest)
        if any(a < split_point < b for _, (a, b) in tokenizer.pre_tokenizer.pre_tokenize_str(text)):
            return False
    return True


def _merged_pieces(tokenizer: Tokenizer, splitting: list[Step]) -> str | None:
    """For SentencePiece's BPE, which sees whole texts: no merge can span what no piece spans."""
    model = tokenizer.model
    if not isinstance(model, models.BPE) or not model.byte_fallback or model.ignore_merges:
        return None
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    if any(step["type"] == "ByteLevel" or "Regex" in step.get("pattern", {}) for step in splitting):
        return None
    pieces = set(tokenizer.get_vocab(with_added_tokens=False))
    single_bytes = {f"<0x{byte:02X}>" for byte in range(0x100)}
    merged = "\0".join(pieces - single_bytes)
    return merged if single_bytes <= pieces and "<0x" not in merged else None
