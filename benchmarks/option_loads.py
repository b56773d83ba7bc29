"""Loads with a JSON schema or sampling options, for a model with random weights.

A grammar needs a tokeniser that spells bytes, and its masks cost more the larger the vocabulary
is. The tokeniser here is made up, with Llama 3's size and a similar mix of tokens.
"""

import random
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.llama_8b import CONFIG

_RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "count": {"type": "integer", "minimum": 0, "maximum": 9999},
    "status": {"enum": ["open", "closed", "pending"]},
    "urgent": {"type": "boolean"},
    "summary": {"type": "string", "maxLength": 200},
}
# A random model rarely closes a string, so each has a limit, and it cannot close the array within
# a few thousand tokens. Its replies therefore keep moving between text, numbers and punctuation.
SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {
        "type": "object",
        "properties": _RECORD,
        "required": list(_RECORD),
        "additionalProperties": False,
    },
}
# What each load adds to the body of a completion request.
SCHEMA_FIELDS = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "records", "schema": SCHEMA}}
}
OPTION_FIELDS = {"top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 5}

_PUNCTUATION_TOKENS = 5000
# How byte-level BPE writes a space and a line break.
_SPACE, _NEWLINE = "\u0120", "\u010a"


def write_byte_tokenizer(folder: Path) -> Path:
    """Write tokenizer.json into `folder`, and return the folder."""
    rng, ordinary_tokens = random.Random(0), CONFIG["bos_token_id"]
    numbers = [str(number).zfill(digits) for digits in (2, 3) for number in range(10**digits)]
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *numbers])

    def grow(stems: list[str], characters: str, longest_piece: int, total: int) -> None:
        """As in BPE, a new token extends an earlier one, and more often a short one."""
        while len(tokens) < total:
            piece = rng.choices(characters, k=rng.randint(1, longest_piece))
            token = stems[int(len(stems) * rng.random() ** 3)] + "".join(piece)
            if token not in tokens:
                tokens[token] = None
                stems.append(token)

    marks = string.punctuation + _NEWLINE
    grow(['"', _SPACE, *marks], marks, 1, len(tokens) + _PUNCTUATION_TOKENS)
    grow([_SPACE, *string.ascii_letters], string.ascii_lowercase, 3, ordinary_tokens)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = range(ordinary_tokens, CONFIG["vocab_size"])
    tokenizer.add_special_tokens([f"<|special_{number}|>" for number in specials])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
