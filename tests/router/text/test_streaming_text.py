import random

import pytest
from tokenizers import Tokenizer, decoders, models

from protocol.model import load_tokenizer
from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings
from tests.support.smollm import smollm_folder


def sentencepiece_style():
    pieces = ["<s>", "▁", "▁the", "▁cat", "s", "ing", "é", *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def stream(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_any_byte_level_tokens_stream_the_text_of_one_decode():
    tokenizer, rng = load_tokenizer(smollm_folder()), random.Random(0)
    for _ in range(500):
        # The low ids are special tokens and single bytes, valid or not.
        tokens = [rng.randrange(rng.choice([260, 49152])) for _ in range(rng.randint(1, 20))]
        assert "".join(stream(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_sentencepiece_tokens_stream_the_text_of_one_decode():
    tokenizer, rng = sentencepiece_style(), random.Random(0)
    units = [[token] for token in range(7)] + [[7 + b for b in c.encode()] for c in "日😀\n"]
    for _ in range(500):
        tokens = [token for unit in rng.choices(units, k=rng.randint(1, 10)) for token in unit]
        assert "".join(stream(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_a_character_is_held_until_it_is_whole():
    tokenizer = load_tokenizer(smollm_folder())
    pieces = stream(tokenizer, tokenizer.encode("🦩").ids)
    assert len(pieces) > 2
    assert [piece for piece in pieces if piece] == ["🦩"]


def test_a_continuation_keeps_its_leading_space():
    assert stream(sentencepiece_style(), [3], context=[0, 2]) == [" cat", ""]


@pytest.mark.parametrize("seed", range(5))
def test_a_stop_string_cuts_the_same_text_however_it_is_divided(seed):
    rng = random.Random(seed)
    for _ in range(300):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        expected = next(
            (
                text[: end - len(stop)]
                for end in range(len(text) + 1)
                for stop in sorted(stops, key=len, reverse=True)
                if text[:end].endswith(stop)
            ),
            text,
        )
        matcher, given, at = StopStrings(stops), "", 0
        while at < len(text) and not matcher.matched:
            given += matcher.push(text[at : (at := at + rng.randint(1, 6))])
        assert given + matcher.flush() == expected


def test_only_a_possible_start_is_withheld():
    matcher = StopStrings(["END"])
    assert [matcher.push(text) for text in ("the E", "N", "T")] == ["the ", "", "ENT"]
