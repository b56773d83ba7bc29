"""The key `trusted_keys`, from the file to a worker's spec."""

import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519

from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from cluster.config.hazards import hazards
from cluster.config.parts import part_digests
from cluster.config.pinning import pin
from cluster.config.preflight import check_blueprint
from protocol.errors import SetupError
from tests.support.signing import KeyPair
from tests.support.word_model import save_weightless_model


@pytest.fixture
def config_with(tmp_path):
    model = str(save_weightless_model(tmp_path / "model"))
    return lambda *keys, **more: parse_config(
        {"model": model, "engine": "sim", "trusted_keys": list(map(str, keys)), **more}
    )


def pinned(config):
    return pin(config, draw_blueprint(config, 0).sources)


def test_the_nodes_get_the_keys_and_need_no_file(config_with, tmp_path):
    keys = KeyPair(tmp_path)
    config = pinned(config_with(keys.public, models={"signed": {}, "open": {"trusted_keys": []}}))
    keys.public.unlink()
    found = {(each.model_key, each.engine.trusted_keys) for each in draw_blueprint(config, 0).pools}
    assert found == {("signed", keys.trusted), ("open", ())}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_may_hold_several_keys(config_with, tmp_path, encoding):
    keys = KeyPair(tmp_path, "old").trusted + KeyPair(tmp_path, "new").trusted
    (path := tmp_path / "keys.pem").write_text("\n# Next\n".join(keys), encoding, newline="\r\n")
    blueprint = draw_blueprint(config_with(path), 0)
    check_blueprint(blueprint)
    assert blueprint.pools[0].engine.trusted_keys == keys


def test_what_is_no_usable_public_key_is_refused_and_never_quoted(config_with, tmp_path):
    private = KeyPair(tmp_path).private
    other_kind = KeyPair(tmp_path, "ed", ed25519.Ed25519PrivateKey.generate()).public
    for value, cause in (
        (private, "holds a private key"),
        (private.read_text(), "an entry holds a private key"),
        (tmp_path / "absent.pub", "cannot read .*absent.pub"),
        (tmp_path / "model" / "config.json", "holds no public key"),
        (other_kind, "must be an elliptic-curve public key"),
    ):
        with pytest.raises(SetupError, match=f"^trusted_keys: .*{cause}") as caught:
            check_blueprint(draw_blueprint(config_with(value), 0))
        assert "BEGIN" not in str(caught.value)


def test_without_the_library_the_cluster_does_not_start(config_with, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "model_signing", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[signing\]'"):
        check_blueprint(draw_blueprint(config_with(KeyPair(tmp_path).public), 0))


def test_a_new_key_in_the_same_file_restarts_the_workers_only(config_with, tmp_path):
    old, new = (part_digests(pinned(config_with(KeyPair(tmp_path).public))) for _ in range(2))
    assert {name for name in old if old[name] != new[name]} == {"prefill", "decode"}


def test_removing_the_keys_counts_as_removing_protection(config_with):
    (hazard,) = hazards(config_with("release.pub"), config_with())
    assert hazard.removes_protection
    assert "signatures" in hazard.text
