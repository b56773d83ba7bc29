import json
import os
import resource
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from cluster.config.file import parse_config
from cluster.hardware import Gpu
from cluster.tools.doctor import host, libraries, report
from tests.support.word_model import save_weightless_model
from tests.trtllm_standin import VARIANTS, installed
from worker.engines.external import definition as external_definition
from worker.engines.external import gpu_checks
from worker.engines.external.import_check import import_fault

GIB = 1 << 30
TOPOLOGY = """\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\x1b[0m
GPU0\t X \t{link}\tPIX\t0-55
GPU1\t{link}\t X \tSYS\t0-55
NIC0\tPIX\tSYS\t X
"""


def config_for(model, **keys):
    return parse_config({"model": str(model), "transfer": {"transport": "grpc"}} | keys)


def problems(findings):
    return [str(finding) for finding in findings if finding.level != "ok"]


@pytest.fixture
def examine_gpus(tmp_path, monkeypatch):
    """What is found of a pool that serves an 8B model's shape from two 40 GiB GPUs."""
    shape = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = save_weightless_model(
        tmp_path, hidden_size=4096, max_position_embeddings=1 << 17, **shape
    )
    monkeypatch.setattr(external_definition, "import_fault", lambda _: None)

    def examine(weight_gib=16, link="NV18", capability="9.0", quantisation=None, **pool):
        with (model / "model.safetensors").open("wb") as weights:
            weights.truncate(weight_gib * GIB)
        exported = {"quantization": {"quant_algo": quantisation}}
        (model / "hf_quant_config.json").write_text(json.dumps(exported))
        listings = {"topo": TOPOLOGY.format(link=link)}
        monkeypatch.setattr(
            gpu_checks, "_nvidia_smi", lambda first, *_: listings.get(first, f"0, {capability}\n")
        )
        pools = {"decode": {"max_context_tokens": 8192} | pool}
        devices = [Gpu(index, "GPU", 40 * GIB, 40 * GIB) for index in range(2)]
        with installed("1.2"):
            found = list(report.examine(config_for(model, engine="trtllm", pools=pools), devices))
        return [each for each in found if each.topic in ("pools.decode", "configuration")]

    return examine


def test_a_pool_that_suits_its_gpus_is_told_what_it_needs(examine_gpus):
    findings = examine_gpus(tensor_parallel=2, quantisation="FP8")
    assert problems(findings) == []
    assert "weights 8.0, KV for 8192 tokens 0.5, transfer buffers 1.0" in findings[1].detail


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weight_gib": 70}, ["fail", "raise tensor_parallel"]),
        ({"max_context_tokens": 1 << 17}, ["fail", "buffers 32.0", "lower max_context_tokens"]),
        ({"tensor_parallel": 2, "link": "PHB"}, ["warn", "GPUs 0 and 1", "pipeline_parallel"]),
        ({"quantisation": "NVFP4"}, ["fail", "weights in nvfp4", "Blackwell"]),
        ({"kv_dtype": "fp8", "capability": "8.0"}, ["fail", "KV in fp8", "Hopper"]),
        ({"tensor_parallel": 3}, ["fail", "does not divide"]),
    ],
)
def test_a_pool_that_does_not_gets_a_remedy(examine_gpus, options, words):
    (problem,) = problems(examine_gpus(**options))
    assert all(word in problem for word in words), problem


def test_builtin_passes_on_a_machine_with_no_gpu(word_model, monkeypatch, capsys):
    monkeypatch.setattr(report, "local_gpus", list)
    monkeypatch.setattr(report, "available_host_bytes", lambda: 64 * GIB)
    assert report.run_doctor(config_for(word_model))
    assert "decode on builtin" in capsys.readouterr().out
    monkeypatch.setattr(report, "available_host_bytes", lambda: GIB)
    assert not report.run_doctor(config_for(word_model))
    assert "fail capacity" in capsys.readouterr().out


def test_a_missing_library_fails_and_the_other_checks_still_run(word_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    findings = {f.topic: f for f in report.examine(config_for(word_model, engine="trtllm"), [])}
    assert findings["TensorRT-LLM"].level == "fail"
    assert "pip install" in findings["TensorRT-LLM"].remedy
    assert "open files" in findings


def test_a_library_that_does_not_import_says_why(tmp_path, monkeypatch):
    path = os.pathsep.join([str(VARIANTS["1.3"]), str(Path(__file__).parents[4])])
    monkeypatch.setenv("PYTHONPATH", path)
    assert import_fault("tensorrt_llm.llmapi") is None
    (tmp_path / "tensorrt_llm.py").write_text("raise ImportError('libmpi.so.40 is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert import_fault("tensorrt_llm.llmapi") == "ImportError: libmpi.so.40 is missing"


def test_a_version_conflict_names_both_sides(tmp_path, monkeypatch):
    (folder := tmp_path / "tensorrt_llm-1.2.1.dist-info").mkdir()
    (folder / "METADATA").write_text(
        "Name: tensorrt-llm\nVersion: 1.2.1\nRequires-Dist: numpy<1\nRequires-Dist: msgspec\n"
        "Requires-Dist: protobuf<1; extra == 'devel'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (conflict,) = [each for each in problems(libraries.check_versions()) if "tensorrt-llm" in each]
    assert "needs numpy<1" in conflict


@pytest.mark.parametrize(("multi_gpu", "level"), [(False, "warn"), (True, "fail")])
def test_dockers_default_shared_memory_is_too_small(monkeypatch, multi_gpu, level):
    monkeypatch.setattr(host.shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    finding = host.check_shared_memory(multi_gpu=multi_gpu)
    assert (finding.level, "--shm-size" in finding.remedy) == (level, True)


@pytest.mark.parametrize(("hard", "remedy"), [(1024, "--ulimit nofile"), (9000, "ulimit -n 9000")])
def test_a_low_file_limit_gets_a_remedy_that_is_possible(monkeypatch, hard, remedy):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, hard))
    assert remedy in host.check_open_files().remedy


def test_the_installed_engines_are_listed_with_their_librarys_version():
    with installed("1.3"):
        present, _, missing = libraries.list_engines().detail.partition("; not installed: ")
    assert present.startswith("installed: builtin, sim, trtllm (TensorRT-LLM 1.3.0rc29)")
    assert ("vllm" in missing) == (find_spec("vllm") is None)
