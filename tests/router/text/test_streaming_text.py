import random

import pytest
from tokenizers import decoders

from protocol.model import load_tokenizer
from router.text.codec import Codec
from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings
from router.text.vocabulary import Vocabulary
from tests.support.smollm import smollm_folder


@pytest.fixture(
    scope="module", params=[pytest.param("byte-level", marks=pytest.mark.model), "sentencepiece"]
)
def vocabulary(request, dialect_models):
    folder = smollm_folder() if request.param == "byte-level" else dialect_models["mistral"]
    return Codec(folder).vocabulary


def stream(vocabulary, tokens, context=()):
    detokenizer = Detokenizer(vocabulary, vocabulary.hidden, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def encode(vocabulary, text):
    return vocabulary.tokenizer.encode(text, add_special_tokens=False).ids


def test_any_tokens_stream_the_text_of_one_decode(vocabulary):
    rng = random.Random(0)
    characters = [encode(vocabulary, each) for each in "日🦩\n é"]
    for _ in range(2000):
        tokens = []
        for _ in range(rng.randint(1, 8)):
            # The low ids are special tokens and single bytes, valid or not.
            anything = [rng.randrange(rng.choice([270, vocabulary.size]))]
            tokens += rng.choice([anything, anything, rng.choice(characters)])
        assert "".join(stream(vocabulary, tokens)) == vocabulary.tokenizer.decode(tokens), tokens


def test_a_character_is_held_until_it_is_whole(vocabulary):
    pieces = stream(vocabulary, encode(vocabulary, "🦩"))
    assert len(pieces) > 2
    assert [piece for piece in pieces if piece] == ["🦩"]


def test_a_long_run_of_bytes_is_given_out_as_it_goes(vocabulary):
    pieces = [piece for piece in stream(vocabulary, encode(vocabulary, "鱻" * 100)) if piece]
    assert "".join(pieces) == "鱻" * 100
    assert max(map(len, pieces)) < 20


def test_a_continuation_keeps_its_leading_space(vocabulary):
    *context, last = encode(vocabulary, "good day")
    assert stream(vocabulary, [last], context) == [" day", ""]


def test_a_context_that_starts_inside_a_character_does_not_spoil_the_next(vocabulary):
    tokens = encode(vocabulary, "a🦩🦩")
    size = (len(tokens) - len(encode(vocabulary, "a"))) // 2
    assert "".join(stream(vocabulary, tokens[-size:], tokens[-size - 2 : -size])) == "🦩"


def test_the_spellings_of_a_texts_tokens_join_to_its_bytes(vocabulary):
    text = " good 🦩 é\n"
    spellings = [vocabulary.spelling(token) for token in encode(vocabulary, text)]
    assert b"".join(data for _, data in spellings) == text.encode()
    assert "bytes:\\xa9" in [name for name, _ in spellings]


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


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        decoders.Metaspace(),
        decoders.WordPiece(prefix="▁"),
        decoders.BPEDecoder(suffix="n"),
        decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 2, 0)]),
    ],
)
def test_the_table_of_plain_tokens_changes_no_piece(dialect_models, decoder):
    tokenizer = load_tokenizer(dialect_models["mistral"])
    tokenizer.decoder = decoder
    tabled, decoded = (Vocabulary(tokenizer, 512) for _ in range(2))
    decoded.plain_text = lambda token: None
    rng, common = random.Random(0), encode(tabled, "a  sun n man")
    for _ in range(500):
        tokens = [rng.choice([rng.randrange(512), rng.choice(common)]) for _ in range(8)]
        assert stream(tabled, tokens[2:], tokens[:2]) == stream(decoded, tokens[2:], tokens[:2])
