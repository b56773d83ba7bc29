"""The command, with the real Model Optimizer and `model-signing`, on a tiny model."""

import json
import math
import os
import random
import shutil
import signal
import socket
import sys

import pytest
import torch
import transformers
from cryptography.hazmat.primitives.asymmetric import ed25519
from packaging.version import Version
from safetensors.torch import load_file
from typer.testing import CliRunner

from cluster.cli.app import app
from cluster.tools.quantize import model_optimizer
from cluster.tools.quantize.samples import split_prompts
from cluster.tools.verify.prompt_file import read_prompts
from protocol.model import load_tokenizer
from tests.support.signing import KeyPair
from tests.support.tiny_models import reference_logits, save_tiny_model
from tests.support.word_model import save_word_tokenizer
from tests.support.workers import WorkerClient, make_order, random_prompt, start_worker, worker_spec
from worker.engines.external.checkpoint import CheckpointInfo

pytestmark = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.5"), reason="Model Optimizer needs a later one"
)
# Random weights have no clear favourite among the tokens, so rounding often changes the choice.
# The default thresholds are tested with a trained model, in test_live_cluster.py.
ANY_ACCURACY = "--min-agreement", 0, "--max-perplexity-change", 10


def save_model(folder, **sizes):
    return save_word_tokenizer(save_tiny_model(folder, "llama", **sizes))


def save_prompts(path, count, words=8):
    rng = random.Random(0)
    lines = (" ".join(f"w{rng.randrange(30, 500)}" for _ in range(words)) for _ in range(count))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), intermediate_size=192)
    # As transformers 4 saved it, like most models on the Hub.
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def output(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models" / "out"


@pytest.fixture
def quantize(model, output, tmp_path):
    """A flag that is given again replaces the default here."""

    def run(*flags, model=model, env=None):
        prompts = save_prompts(tmp_path / "few.txt", 8)
        line = ["quantize", model, "--format", "fp8", "-o", output, "--prompts", prompts, *flags]
        result = CliRunner().invoke(app, list(map(str, line)), env=env, catch_exceptions=False)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def complaint(quantize, output):
    def run(*flags, **options):
        before = sorted(output.parent.rglob("*"))
        result = quantize(*flags, **options)
        assert (result.exit_code, result.stdout) == (2, "")
        assert sorted(output.parent.rglob("*")) == before
        *earlier, line = result.stderr.splitlines()
        assert not [each for each in earlier if each.startswith("baton:")]
        return line

    return run


def record_in(folder):
    return json.loads((folder / "baton_quantize.json").read_text())


async def test_a_signed_fp8_checkpoint_is_made_offline_and_a_worker_serves_it(
    quantize, model, output, tmp_path, monkeypatch
):
    keys, prompts = KeyPair(tmp_path, password=b"sesame"), save_prompts(tmp_path / "p.txt", 16, 150)
    flags = "--prompts", prompts, "--kv-cache-dtype", "fp8", "--sign", keys.private, "--json"
    used = []
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda *arguments: used.append(arguments))
        patch.setattr(socket, "getaddrinfo", lambda *arguments: used.append(arguments))
        result = quantize(*flags, "--min-agreement", 0.9, env={"BATON_SIGNING_PASSWORD": "sesame"})
    assert (result.exit_code, used) == (0, []), result.output
    assert "Calibrating" in result.stderr
    assert "12/12" in result.stderr

    record = record_in(output)
    assert json.loads(result.stdout) == record | {"folder": str(output), "signed": True}
    assert (record["passed"], record["notes"]) == (True, [])
    assert record["source"]["weights_sha256"].keys() == {"model.safetensors"}
    assert record["versions"]["nvidia-modelopt"] == sys.modules["modelopt"].__version__
    assert prompts.read_text()[:20] not in result.stdout

    tokenizer = load_tokenizer(model)
    samples = split_prompts(read_prompts(prompts), lambda p: tokenizer.encode(p.text).ids, 999, 99)
    losses = [
        torch.nn.functional.cross_entropy(reference_logits(model, ids)[:-1], torch.tensor(ids[1:]))
        for ids in (each.token_ids for each in samples.held_out)
    ]
    figures = record["accuracy"]
    assert figures["tokens"] == 4 * 149
    assert figures["reference_perplexity"] == pytest.approx(math.exp(sum(losses) / 4), 0.005)
    assert 0.5 < figures["agreement"] < 1

    weights = load_file(output / "model.safetensors")
    assert weights["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert "model.layers.0.self_attn.k_proj.k_scale" in weights
    assert "rope_theta" in json.loads((output / "config.json").read_text())
    assert len({path.stat().st_mode for path in output.iterdir()}) == 1
    assert list(output.parent.iterdir()) == [output]

    server = await start_worker(worker_spec(output, "decode", "builtin", trusted_keys=keys.trusted))
    client = WorkerClient(server)
    outcome = await client.run(make_order(prompt := random_prompt(20), max_tokens=1))
    await client.close()
    await server.close()
    assert server.worker.info.layout.kv_dtype == "fp8"
    assert outcome.tokens[0] in reference_logits(model, prompt)[-1].topk(3).indices


def test_int4_awq_takes_a_group_size_that_fits_and_a_small_sample_is_noted(quantize, output):
    result = quantize("--format", "int4_awq", *ANY_ACCURACY)
    assert result.exit_code == 0, result.output
    assert "too small to judge perplexity and token agreement (14 of the 500" in result.stdout
    assert record_in(output)["notes"]
    assert CheckpointInfo.read(output).quantisation == "w4a16_awq"
    stated = json.loads((output / "hf_quant_config.json").read_text())["quantization"]
    assert (stated["group_size"], stated["kv_cache_quant_algo"]) == (64, None)
    assert not (output / "model.sig").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nvfp4_is_produced_on_a_gpu(quantize, output):
    result = quantize("--format", "nvfp4", "--kv-cache-dtype", "nvfp4", *ANY_ACCURACY)
    assert result.exit_code == 0, result.output
    info = CheckpointInfo.read(output)
    assert (info.quantisation, info.kv_quantisation) == ("nvfp4", "nvfp4")


@pytest.mark.parametrize("flag", ["--format", "--kv-cache-dtype"])
def test_nvfp4_is_refused_without_a_gpu(complaint, monkeypatch, flag):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert f"{flag} nvfp4 needs an NVIDIA GPU" in complaint(flag, "nvfp4")


def test_a_folder_is_replaced_only_with_the_flag_and_by_a_checkpoint_that_passed(
    quantize, complaint, output, tmp_path
):
    output.mkdir()
    (output / "earlier").touch()
    assert "add --overwrite" in complaint()

    prompts, key = save_prompts(tmp_path / "p.txt", 8, 300), KeyPair(tmp_path).private
    flags = "--prompts", prompts, "--sign", key, "--max-perplexity-change", 0
    result = quantize("--overwrite", *flags)
    assert result.exit_code == 1
    assert "(--max-perplexity-change 0)" in result.stdout
    assert os.listdir(output) == ["earlier"]  # noqa: PTH208
    (failed,) = output.parent.glob("out.failed-*")
    assert str(failed) in result.stdout
    assert (record_in(failed)["passed"], (failed / "model.sig").exists()) == (False, False)

    assert quantize("--overwrite", *ANY_ACCURACY).exit_code == 0
    assert not (output / "earlier").exists()
    assert set(output.parent.iterdir()) == {output, failed}
    assert "is already quantised" in complaint("-o", output.parent / "twice", model=output)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_leaves_nothing(quantize, output, monkeypatch, number):
    export = model_optimizer.export

    def export_and_interrupt(model, folder):
        export(model, folder)
        assert not output.exists()
        signal.raise_signal(number)

    monkeypatch.setattr(model_optimizer, "export", export_and_interrupt)
    # The tests may have been started with the signal ignored.
    previous = signal.signal(number, signal.default_int_handler)
    try:
        assert quantize().exit_code == 128 + number
    finally:
        signal.signal(number, previous)
    assert not list(output.parent.iterdir())


def test_the_output_may_not_replace_an_input_or_a_file(complaint, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copies" / "model")
    for target in (copy, copy.parent):
        assert f"would replace {copy}" in complaint("-o", target, "--overwrite", model=copy)
    assert "few.txt" in complaint("-o", tmp_path, "--overwrite")
    assert "is not a folder" in complaint("-o", copy / "config.json", "--overwrite")
    assert "Not a directory" in complaint("-o", copy / "config.json" / "out")


def test_too_few_prompts_are_refused(complaint, tmp_path):
    assert "but it has 7" in complaint("--prompts", save_prompts(tmp_path / "p.txt", 7))
    (tmp_path / "p.txt").write_text("good day\nopen land\n" * 10)
    assert "but only 2 differ" in complaint("--prompts", tmp_path / "p.txt")
    assert "too short" in complaint("--prompts", save_prompts(tmp_path / "p.txt", 9, words=1))


def test_a_key_that_cannot_sign_is_refused(complaint, tmp_path):
    for key, cause in (
        (tmp_path / "absent.key", "cannot read"),
        (KeyPair(tmp_path).public, "elliptic-curve private key"),
        (KeyPair(tmp_path, "ed", ed25519.Ed25519PrivateKey.generate()).private, "elliptic-curve"),
        (KeyPair(tmp_path, "locked", password=b"x").private, "BATON_SIGNING_PASSWORD"),
    ):
        assert cause in complaint("--sign", key)


def test_a_model_that_the_format_does_not_fit_is_refused(complaint, tmp_path):
    narrow = save_model(tmp_path / "narrow", intermediate_size=160)
    assert "multiple of 64, but this model has one of 160" in complaint(
        "--format", "int4_awq", model=narrow
    )


def test_without_model_optimizer_it_says_what_to_install(complaint, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelopt", None)
    assert "pip install '.[quantize]'" in complaint()
