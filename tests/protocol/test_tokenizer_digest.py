"""The digest follows what a tokeniser does, and not how its file was saved."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from protocol.model import load_tokenizer, tokenizer_digest


def digest_after(folder, change, **saving):
    vocabulary = {token: at for at, token in enumerate(["?", *"Tthe", "th", "he", "the"])}
    merges = [("t", "h"), ("h", "e"), ("th", "e")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    content = json.loads(tokenizer.to_str())
    change(content)
    (folder / "tokenizer.json").write_text(json.dumps(content, **saving))
    return tokenizer_digest(load_tokenizer(folder))


def test_the_same_tokeniser_saved_another_way_has_the_same_digest(tmp_path):
    def as_an_older_library_saves_it(content):
        content["model"]["merges"] = ["t h", "h e", "th e"]
        del content["model"]["ignore_merges"]
        content["truncation"] = {"max_length": 2, "stride": 0, "strategy": "LongestFirst"}

    resaved = digest_after(tmp_path, as_an_older_library_saves_it, indent=2, sort_keys=True)
    assert resaved == digest_after(tmp_path, lambda _: None)


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["model"]["vocab"].update(extra=8),
        lambda content: content["model"]["vocab"].update(he=7, the=6),
        lambda content: content["model"]["merges"].reverse(),
        lambda content: content.update(normalizer={"type": "Lowercase"}),
        lambda content: content.update(pre_tokenizer=None),
    ],
)
def test_a_tokeniser_that_gives_other_ids_has_another_digest(tmp_path, change):
    assert digest_after(tmp_path, change) != digest_after(tmp_path, lambda _: None)
