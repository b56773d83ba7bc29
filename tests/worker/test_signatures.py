"""Real workers, and folders that the real `model-signing` library signed."""

import base64
import dataclasses
import json
import shutil
import socket

import pytest
from huggingface_hub import constants as hub_constants

from cluster.config.blueprint import ROLES
from protocol.errors import SetupError
from protocol.model import ModelSource
from tests.support.signing import KeyPair, flip_last_byte
from tests.support.tiny_models import save_tiny_model
from tests.support.word_model import save_weightless_model, save_word_tokenizer
from tests.support.workers import ACCESS, start_worker, worker_spec
from tests.worker.engines.builtin.test_adapters import save_adapter
from worker.engines.registry import ENGINES
from worker.server import WorkerServer
from worker.settings import SpeculationSettings
from worker.signatures import verify_folder, verify_pool


@pytest.fixture
def keys(tmp_path):
    return KeyPair(tmp_path)


@pytest.fixture
def signed(tmp_path, keys):
    folder = save_weightless_model(tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"weights")
    return keys.sign(folder)


def refusal(folder, keys):
    with pytest.raises(SetupError) as caught:
        verify_folder(folder, keys.trusted)
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def test_a_worker_starts_on_a_signed_folder(signed, keys):
    server = await start_worker(worker_spec(signed, "decode", trusted_keys=keys.trusted))
    assert server.worker.info.total_blocks
    await server.close()


@pytest.mark.parametrize("engine", ENGINES)
async def test_one_flipped_byte_stops_a_worker_before_its_engine_starts(signed, keys, engine):
    flip_last_byte(signed / "model.safetensors")
    spec = worker_spec(signed, "decode", engine, trusted_keys=keys.trusted)
    server = WorkerServer(spec, ROLES["decode"], "127.0.0.1", ACCESS)
    with pytest.raises(SetupError, match=r"^model: .*signature: 'model\.safetensors' was changed$"):
        await server.start()
    await server.close()


def test_changed_missing_and_added_files_are_all_named(signed, keys):
    flip_last_byte(signed / "config.json")
    (signed / "tokenizer.json").unlink()
    (signed / "more").mkdir()
    (signed / "more" / "a\nb.py").touch()
    assert refusal(signed, keys).endswith(
        r": 'config.json' was changed, 'tokenizer.json' is missing, 'more/a\nb.py' was added"
    )
    for number in range(20):
        (signed / f"{number}.txt").touch()
    assert refusal(signed, keys).endswith("was added, and 13 more")


def test_a_file_that_the_signature_leaves_out_is_refused(signed, keys):
    keys.sign(signed, "model.safetensors")
    assert refusal(signed, keys).endswith(": 'model.safetensors' was added")


def test_a_folder_without_a_sound_signature_is_refused(signed, keys):
    signature = signed / "model.sig"
    bundle = json.loads(signature.read_text())
    envelope = bundle["dsseEnvelope"]
    envelope["payload"] = base64.b64encode(base64.b64decode(envelope["payload"]) + b" ").decode()
    signature.write_text(json.dumps(bundle))
    assert refusal(signed, keys).endswith("model.sig has been changed since it was made")
    for content in ("", "{}", "[]"):
        signature.write_text(content)
        assert "model.sig cannot be checked" in refusal(signed, keys)
    signature.unlink()
    assert "has no model.sig" in refusal(signed, keys)


def test_any_trusted_key_will_do_and_no_other(signed, keys, tmp_path):
    other = KeyPair(tmp_path, "other")
    verify_folder(signed, other.trusted + keys.trusted)
    assert refusal(signed, other).endswith("was not made with any of trusted_keys")


def test_a_model_in_the_hubs_cache_is_verified_through_its_links(
    signed, keys, tmp_path, monkeypatch
):
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    source = ModelSource("team/model", "a" * 40)
    (snapshot := tmp_path / "models--team--model" / "snapshots" / source.revision).mkdir(
        parents=True
    )
    for path in signed.iterdir():
        (snapshot / path.name).symlink_to(path)
    # The Hub adds this to every repository.
    (snapshot / ".gitattributes").touch()
    spec = worker_spec(signed, "decode", trusted_keys=keys.trusted).engine
    spec = dataclasses.replace(spec, model=source)
    verify_pool(spec)
    flip_last_byte(signed / "model.safetensors")
    with pytest.raises(SetupError, match=rf"{source.revision} .*'model\.safetensors' was changed"):
        verify_pool(spec)


def test_an_added_link_to_a_folder_is_refused(signed, keys, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (signed / "templates").symlink_to(tmp_path / "elsewhere")
    assert "templates' is a link to a folder" in refusal(signed, keys)


@pytest.mark.parametrize(
    "setting", ["adapters.sql", "engine_dir", "speculation.model", "tokenizer"]
)
def test_every_other_folder_of_a_pool_is_verified(signed, keys, tmp_path, setting):
    other = str(shutil.copytree(signed, tmp_path / "other"))
    pool = {
        "adapters.sql": {"adapters": {"sql": other}},
        "engine_dir": {"engine_dir": other},
        "speculation.model": {"speculation": SpeculationSettings("draft", model=other)},
    }.get(setting)
    spec = worker_spec(signed, "decode", pool=pool, trusted_keys=keys.trusted).engine
    if setting == "tokenizer":
        spec = dataclasses.replace(spec, model=ModelSource(str(signed), "", ModelSource(other)))
    verify_pool(spec)
    flip_last_byte(tmp_path / "other" / "config.json")
    with pytest.raises(SetupError, match=rf"^{setting}: .*'config\.json' was changed$"):
        verify_pool(spec)


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_a_running_worker_takes_only_a_signed_adapter(tmp_path, keys):
    model = keys.sign(save_word_tokenizer(save_tiny_model(tmp_path / "model", "qwen2")))
    sources = {"sql": save_adapter(tmp_path / "sql", model, r=2, target_modules=["q_proj"])}
    server = await start_worker(worker_spec(model, "decode", "builtin", trusted_keys=keys.trusted))
    try:
        keys.sign(tmp_path / "sql")
        flip_last_byte(tmp_path / "sql" / "adapter_model.safetensors")
        with pytest.raises(SetupError, match=r"adapters\.sql: .*'adapter_model\.safetensors' was"):
            await server.adapters.update(sources)
        assert not server.worker.hello.adapters
        keys.sign(tmp_path / "sql")
        await server.adapters.update(sources)
        assert server.worker.hello.adapters == ["sql"]
    finally:
        await server.close()


def test_verifying_opens_no_socket(signed, keys, monkeypatch):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("the network was used"))
    verify_folder(signed, keys.trusted)
