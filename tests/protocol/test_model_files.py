import base64
import json
import subprocess
import sys
from functools import partial

import pytest
import tiktoken
from huggingface_hub import cached_assets_path
from transformers import PreTrainedTokenizerFast

from protocol import tokenizer_conversion
from protocol.errors import SetupError
from protocol.model import ModelLimits, ModelSource, load_tokenizer, read_tokenizer_digest
from tests.support.dialect_models import save_dialect_model
from tests.support.word_model import save_weightless_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
PIECES = [bytes([byte]) for byte in range(256)] + [b"12", b"123", b"34", b"1234", b"ti", b"tide"]
# Unlike the default expression, this keeps four digits together.
PATTERN = r"\p{N}{1,4}|\p{L}+|[^\p{L}\p{N}]"
TEXT = "tide 12345 tides, 你好"


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        ({"rope_scaling": YARN}, 16384),
        ({"rope_parameters": YARN}, 16384),
        ({"text_config": {"rope_scaling": {"type": "yarn", "factor": 2}}}, 8192),
        # Already scaled, as in DeepSeek's and gpt-oss's files.
        ({"rope_scaling": YARN, "max_position_embeddings": 16384}, 16384),
        ({"rope_scaling": YARN | {"factor": 1}, "max_position_embeddings": 5000}, 5000),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 4096),
    ],
)
def test_yarn_lengthens_the_context(tmp_path, config, tokens):
    assert ModelLimits.read(save_weightless_model(tmp_path, **config)).max_context_tokens == tokens


def test_a_yarn_factor_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(SetupError, match="YaRN"):
        ModelLimits.read(save_weightless_model(tmp_path, rope_scaling=YARN | {"factor": "four"}))


def configure(folder, **keys):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def test_tokens_added_only_in_the_configuration_get_the_ids_that_transformers_gives(tmp_path):
    size = load_tokenizer(save_dialect_model(tmp_path, "hermes")).get_vocab_size()
    digest = read_tokenizer_digest(ModelSource(str(tmp_path)))
    added = {size: {"content": "<|turn|>", "special": True}, size + 1: {"content": "<plan>"}}
    configure(
        tmp_path,
        added_tokens_decoder=added,
        pad_token="<|pad|>",
        additional_special_tokens=["<|more|>"],
    )
    text = "<|turn|>good <plan> day<|more|><|pad|>"
    ids = load_tokenizer(tmp_path).encode(text).ids
    assert ids == PreTrainedTokenizerFast.from_pretrained(tmp_path)(text)["input_ids"]
    assert load_tokenizer(tmp_path).decode(ids, skip_special_tokens=True) == "good <plan> day"
    assert read_tokenizer_digest(ModelSource(str(tmp_path))) != digest


def test_a_configured_token_keeps_its_id_after_a_gap_and_never_takes_anothers(tmp_path):
    save_dialect_model(tmp_path, "hermes")
    configure(tmp_path, added_tokens_decoder={1: {"content": "<a>"}, 500: {"content": "<b>"}})
    tokenizer = load_tokenizer(tmp_path)
    assert [tokenizer.token_to_id(each) for each in ("<a>", "<b>")] == [None, 500]


@pytest.mark.parametrize(
    ("added", "cause"), [({10**9: {"content": "<a>"}}, "id 1000000000"), ({7: "<a>"}, "invalid")]
)
def test_a_nonsensical_added_token_is_refused(tmp_path, added, cause):
    configure(save_weightless_model(tmp_path), added_tokens_decoder=added)
    with pytest.raises(SetupError, match=cause):
        load_tokenizer(tmp_path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model with no tokeniser, and an empty cache of conversions."""
    cache = partial(cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(tokenizer_conversion, "cached_assets_path", cache)
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    folder = save_weightless_model(tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    return folder


def tiktoken_ids(text):
    ranks = {piece: rank for rank, piece in enumerate(PIECES)}
    return tiktoken.Encoding("", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={}).encode(
        text
    )


def save_tiktoken(folder, code):
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_tides.py").write_text(code)
    added = {300: {"content": "[BOS]", "special": True}}
    configure(folder, added_tokens_decoder=added, bos_token="[BOS]", add_bos_token=True)


@pytest.mark.heavy
def test_a_tiktoken_file_is_converted_once_with_the_models_own_pattern(folder, monkeypatch):
    code = f"raise SystemExit\nclass T:\n    pat_str = '|'.join({PATTERN.split('|')!r})"
    save_tiktoken(folder, code)
    assert load_tokenizer(folder).encode(TEXT).ids == [300, *tiktoken_ids(TEXT)]
    monkeypatch.delattr(subprocess, "run")
    assert load_tokenizer(folder).decode(tiktoken_ids(TEXT)) == TEXT


@pytest.mark.slow
def test_a_tekken_file_is_converted_without_torch_or_transformers_in_the_process(folder):
    vocab = [{"token_bytes": base64.b64encode(piece).decode()} for piece in [*PIECES, b"tides"]]
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    config = {"pattern": PATTERN, "default_num_special_tokens": 10}
    tekken = {
        "config": config | {"default_vocab_size": 10 + len(PIECES)},
        "vocab": vocab,
        "special_tokens": [{"rank": at, "token_str": each} for at, each in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    program = (
        "import pathlib, sys; from router.text.codec import Codec;"
        f"codec = Codec(pathlib.Path({str(folder)!r}), chat_template='{{{{ eos_token }}}}');"
        f"print(codec.tokenizer.encode({'[INST]' + TEXT!r}).ids, codec.eos_token_ids);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == f"{[1, 3, *(10 + each for each in tiktoken_ids(TEXT))]} (2,)\nset()\n"


def test_a_pattern_that_only_running_the_models_code_would_give_is_not_guessed(folder):
    save_tiktoken(folder, "pat_str = make_pattern()")
    with pytest.raises(SetupError, match="does not run a model's code; set the key tokenizer"):
        load_tokenizer(folder)


@pytest.mark.slow
def test_a_sentencepiece_file_is_refused_with_a_remedy(folder):
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\x00\x00\x00\x00\x18\x02")
    with pytest.raises(SetupError, match=r"cannot convert .*set the key tokenizer"):
        load_tokenizer(folder)


def test_a_model_with_no_tokeniser_can_borrow_one(folder, tmp_path):
    with pytest.raises(SetupError, match=r"no tokenizer\.json"):
        read_tokenizer_digest(ModelSource(str(folder)))
    other = ModelSource(str(save_weightless_model(tmp_path / "other")))
    borrowing = ModelSource(str(folder), tokenizer=other)
    assert read_tokenizer_digest(borrowing) == read_tokenizer_digest(other)
