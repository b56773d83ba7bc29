"""The keys that replace a model's chat template and tokeniser."""

import json

import pytest

from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from cluster.config.parts import part_digests
from cluster.config.pinning import pin
from cluster.config.preflight import check_blueprint
from cluster.render.paths import move_paths
from protocol.errors import SetupError
from protocol.model import read_tokenizer_digest, tokenizer_digest
from router.control.pools import ROUTERS
from router.text.chat_template import Conversation
from router.text.codec import Codec
from tests.support.dialect_models import save_dialect_model
from tests.support.word_model import save_weightless_model

TEMPLATE = "é {{ messages[0].content }}\n{{ 1 }}"
HELLO = Conversation([{"role": "user", "content": "sun"}])


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_weightless_model(tmp_path / "model")
    return lambda **keys: parse_config({"model": "model", "engine": "sim"} | keys)


def codec_of(config):
    router = draw_blueprint(config, 0).router
    return Codec.of(router.model, router.chat_template)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("chat.jinja", TEMPLATE.encode()),
        ("windows.jinja", TEMPLATE.replace("\n", "\r\n").encode("utf-16")),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE}).encode()),
    ],
)
def test_a_template_file_replaces_the_models_and_travels_as_text(configured, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    config = configured(chat_template=name)
    pinned = pin(config, draw_blueprint(config, 0).sources)
    (tmp_path / name).unlink()
    assert codec_of(pinned).chat_template.render(HELLO) == "é sun\n1"


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "chat_template: cannot read"), ("", "not hold a Jinja"), ("{% if %}", "line 1")],
)
def test_a_bad_template_file_stops_the_start(configured, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(SetupError, match=cause):
        check_blueprint(draw_blueprint(configured(chat_template="chat.jinja"), 0))


def test_a_template_in_chat_template_json_is_used(configured, tmp_path):
    (tmp_path / "model/tokenizer_config.json").write_text("{}")
    (tmp_path / "model/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert codec_of(configured()).chat_template.render(HELLO) == "é sun\n1"


def test_routers_and_workers_share_another_tokeniser(configured, tmp_path):
    save_dialect_model(tmp_path / "other", "hermes")
    (tmp_path / "model/tokenizer.json").unlink()
    config = configured(tokenizer="other")
    blueprint, codec = draw_blueprint(config, 0), codec_of(config)
    assert codec.encode_chat(HELLO, 100)[0].tokens[0] == codec.tokenizer.token_to_id("<|im_start|>")
    check_blueprint(blueprint)
    announced = {read_tokenizer_digest(spec.engine.model) for spec in blueprint.pools}
    assert announced == {tokenizer_digest(codec.tokenizer)}
    assert pin(config, blueprint.sources).tokenizer == str(tmp_path / "other")


def test_a_template_restarts_the_routers_and_a_tokeniser_restarts_everything(configured):
    def restarted(**keys):
        before, after = part_digests(configured()), part_digests(configured(**keys))
        return {name for name in before if before[name] != after[name]}

    assert restarted(chat_template=TEMPLATE) == {ROUTERS}
    assert restarted(tokenizer="./other") == {ROUTERS, "prefill", "decode"}


def test_both_files_are_copied_to_a_clusters_nodes(configured):
    config = configured(tokenizer="./other", chat_template="chat.jinja")
    moved = move_paths(config, lambda key, _: f"/node/{key}")
    assert (moved.tokenizer, moved.chat_template) == ("/node/tokenizer", "/node/chat_template")
