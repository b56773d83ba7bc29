"""Whatever keeps `baton serve` from starting gives one line and a non-zero exit."""

import os
import shutil
import signal
import socket
import subprocess
from importlib.util import find_spec

import psutil
import pytest
import yaml

from tests.support.cluster import BATON, free_port, run_cluster
from tests.support.tiny_models import save_byte_tokenizer
from tests.support.waiting import wait_until
from tests.support.word_model import save_weightless_model


@pytest.fixture
def refusal(tmp_path, word_model):
    def run(config, *flags):
        config = {"model": str(word_model), "router": {"port": free_port()}} | config
        (tmp_path / "baton.yaml").write_text(yaml.safe_dump(config))
        result = subprocess.run(
            [*BATON, "serve", "-c", "baton.yaml", *flags],
            cwd=tmp_path,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 1
        assert "Starting Ray" not in result.stdout
        (line,) = result.stderr.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"modle": "x"}, "unknown key 'modle'; did you mean 'model'?"),
        ({"model": "nobody/no-such-model"}, "neither a folder nor"),
        ({"model": "./missing"}, "is not a folder"),
        ({"model": "."}, "has no config.json"),
        ({}, "has no safetensors weights"),
        ({"max_context_tokens": 5000}, "above the model's 4096"),
        ({"pools": {"decode": {"gpus_per_worker": 1}}}, "need 1 GPU(s) and this machine has 0"),
        ({"pools": {"decode": {"kv_cache_tokens": 10**11}}}, "pools.decode: a worker needs"),
        ({"pools": {"decode": {"min_replicas": 10**5}}}, "Ray and the workers need"),
        ({"pools": {"decode": {"tensor_parallel": 2}}}, "tensor_parallel needs engine: trtllm"),
        ({"pools": {"decode": {"speculation": {"method": "mtp"}}}}, "mtp needs engine: trtllm"),
        ({"engine": "sim", "pools": {"decode": {"kv_dtype": "fp8"}}}, "needs engine: builtin or"),
        ({"pools": {"decode": {"adapters": {"sql": "."}}}}, "pools.decode: adapters.sql: "),
        ({"pools": {"decode": {"host_kv_cache_gib": 10**5}}}, "host_kv_cache_gib"),
    ],
)
@pytest.mark.heavy
def test_a_configuration_that_cannot_run(refusal, config, cause):
    assert cause in refusal(config)


def test_an_unsupported_architecture(refusal, tmp_path):
    save_weightless_model(tmp_path / "m", model_type="gpt2", architectures=["GPT2LMHeadModel"])
    assert "gpt2" in refusal({}, "m").lower()


def test_a_draft_model_with_another_vocabulary(refusal, tmp_path):
    save_byte_tokenizer(save_weightless_model(tmp_path / "small"))
    speculation = {"method": "draft", "model": "small"}
    line = refusal({"pools": {"decode": {"speculation": speculation}}})
    assert "pools.decode: speculation.model: small has another vocabulary" in line


def test_a_taken_port(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is taken" in refusal({}, "--port", str(port))
        for_grpc = {"router": {"grpc_port": port}}
        assert "another with router.grpc_port" in refusal(for_grpc, "--port", str(free_port()))
        assert "grpc_port must differ from port" in refusal(for_grpc, "--port", str(port))


@pytest.mark.skipif(find_spec("tensorrt_llm") is not None, reason="the library is installed")
def test_trtllm_without_its_library(refusal):
    assert "pip install" in refusal({}, "--engine", "trtllm")


def test_ray_2_55_without_socat(refusal, tmp_path, monkeypatch):
    record = tmp_path / "ray-2.55.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: ray\nVersion: 2.55.1\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Ray 2.55.1 needs socat" in refusal({"engine": "sim"})


@pytest.mark.timeout(900)
def test_a_worker_that_cannot_load_ends_the_cluster(tmp_path):
    (save_weightless_model(tmp_path / "m") / "model.safetensors").write_bytes(b"cut short")
    with run_cluster(tmp_path, {"model": "m"}, wait=False) as cluster:
        assert cluster.process.wait(280) == 1
    last_line = cluster.output.splitlines()[-1]
    shutil.rmtree(last_line.partition("(logs: ")[2].partition("/session_latest")[0])
    assert "failed to start" in last_line
    assert "model.safetensors" in last_line
    assert "Traceback" not in cluster.output


@pytest.mark.timeout(900)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_ray_starts_leaves_no_process(tmp_path, word_model, number):
    with run_cluster(tmp_path, {"model": str(word_model), "engine": "sim"}, wait=False) as cluster:
        wait_until(lambda: "raylet" in [each.name() for each in cluster.processes()], 120)
        processes = cluster.processes()
        cluster.stop(number)
        _, alive = psutil.wait_procs(processes, timeout=30)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert "Traceback" not in cluster.output


@pytest.mark.parametrize(
    ("address", "cause"),
    [("http://127.0.0.1:8265", "must be auto or"), ("127.0.0.1:{port}", "no Ray cluster answers")],
)
@pytest.mark.heavy
def test_an_address_with_no_cluster(refusal, address, cause):
    assert cause in refusal({}, "--address", address.format(port=free_port()))


@pytest.mark.parametrize(("limit", "is_warned_of"), [("-Sn 1024", False), ("-n 1024", True)])
def test_a_dry_run_warns_of_a_file_limit_that_cannot_be_raised(word_model, limit, is_warned_of):
    flags = [str(word_model), "--engine", "sim", "--port", str(free_port()), "--dry-run"]
    result = subprocess.run(
        ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh", *BATON, "serve", *flags],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert "Pool decode: 1 x sim" in result.stdout
    assert "Starting Ray" not in result.stdout
    assert ("the hard limit on open files is 1024" in result.stderr) == is_warned_of
