import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from cluster.config.file import parse_config, read_config
from protocol.errors import SetupError
from tests.support.word_model import save_weightless_model
from tests.support.workers import worker_spec
from tests.worker.engines.trtllm.helpers import (
    only_1_2,
    only_1_3,
    save_built_folder,
    save_hybrid_model,
)
from worker.engines.registry import engine_definition
from worker.settings import PoolSettings, SpeculationSettings

EXAMPLES = sorted((Path(__file__).parents[4] / "deploy" / "examples").glob("trtllm-*.yaml"))


@pytest.fixture
def model(tmp_path):
    shape = {"num_attention_heads": 24, "num_key_value_heads": 6, "hidden_size": 96}
    return save_weightless_model(tmp_path / "model", **shape)


def check(model, prefill=None, decode=None, **fields):
    pools = {"prefill": prefill, "decode": decode}
    engine_definition("trtllm").check_pools(
        {
            role: worker_spec(model, role, "trtllm", pool=pool, **fields).engine
            for role, pool in pools.items()
        }
    )


def trtllm_only_keys(pool):
    return engine_definition("builtin").unsupported_options(pool)


def engine_args(**args):
    return {"engine_args": args}


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        ({"tensor_parallel": 5}, "tensor_parallel .* 24 heads"),
        ({"tensor_parallel": 4}, "tensor_parallel .* 6 KV heads"),
        ({"pipeline_parallel": 3}, "pipeline_parallel .* 2 layers"),
        ({"tensor_parallel": 2, "expert_parallel": 2}, "expert_parallel needs a mixture"),
        (
            engine_args(tensor_parallel_size=2),
            "engine_args.tensor_parallel_size .* tensor_parallel",
        ),
        (engine_args(cache_transceiver_config=None), "engine_args.cache_transceiver_config must"),
        (
            engine_args(cache_transceiver_config={"kv_transfer_timeout_ms": None}),
            "engine_args.cache_transceiver_config.kv_transfer_timeout_ms is not allowed",
        ),
        (engine_args(disable_overlap_scheduler=False), "engine_args.disable_overlap_scheduler"),
        (engine_args(speculative_config={}), "engine_args.speculative_config only adds"),
        (
            {"pipeline_parallel": 2, "speculation": SpeculationSettings("ngram")},
            "speculation cannot be used with pipeline_parallel",
        ),
        (engine_args(sampler_type="TRTLLMSampler"), "engine_args.sampler_type: only .* 1.2"),
        ({"engine_dir": "/no/such/folder"}, "engine_dir: .* has no config.json"),
    ],
)
def test_a_pool_that_cannot_work_is_refused_by_its_key(model, pool, message):
    with pytest.raises(SetupError, match=f"^pools.prefill: {message}"):
        check(model, prefill=pool)


@pytest.mark.parametrize(
    ("prefill", "decode", "key"),
    [
        ({"kv_dtype": "fp8"}, None, "kv_dtype"),
        (None, {"speculation": SpeculationSettings("mtp")}, "speculation"),
        ({"tensor_parallel": 2}, {"tensor_parallel": 3}, "tensor_parallel"),
        ({"adapters": {"sql": "a/b"}}, {"adapters": {"sql": "a/c"}}, "adapters.sql"),
        (
            engine_args(cache_transceiver_config={"transceiver_runtime": "CPP"}),
            None,
            "engine_args.cache_transceiver_config.transceiver_runtime",
        ),
    ],
)
def test_pools_that_cannot_exchange_kv_are_refused_by_the_key(model, prefill, decode, key):
    with pytest.raises(SetupError, match=f"pools prefill and decode cannot exchange KV: {key}"):
        check(model, prefill, decode)


def test_only_the_cpp_transceiver_needs_powers_of_two(model, line):
    degrees = [{"tensor_parallel": 3}, {"tensor_parallel": 6}]
    if line == "1.3":
        check(model, *degrees)
        cpp = engine_args(cache_transceiver_config={"transceiver_runtime": "CPP"})
        degrees = [each | cpp for each in degrees]
    with pytest.raises(SetupError, match=r"tensor_parallel \(3\) must be a power of two"):
        check(model, *degrees)


def test_attention_data_parallelism_counts_as_one_degree(model, line):
    check(
        model,
        {"tensor_parallel": 2},
        {"tensor_parallel": 3} | engine_args(enable_attention_dp=True),
    )


@only_1_2
def test_a_hybrid_model_is_not_split_on_a_release_that_loses_its_state(line, tmp_path):
    with pytest.raises(SetupError, match=r"cannot exchange KV: .* recurrent state"):
        check(save_hybrid_model(tmp_path))


@pytest.mark.parametrize(("bounce_mb", "late_gib"), [(None, 0), (512, 1)])
def test_the_doctor_counts_only_the_buffers_that_the_release_has(model, line, bounce_mb, late_gib):
    pool = engine_args(cache_transceiver_config={"kv_cache_bounce_size_mb": bounce_mb})
    spec = worker_spec(model, "decode", "trtllm", pool=pool if bounce_mb else None).engine
    two_prompts_bytes = 2 * 4096 * 2 * (2 * 6 * 4) * 2
    expected = two_prompts_bytes if line == "1.2" else late_gib << 30
    assert engine_definition("trtllm").transfer_buffer_bytes(spec) == expected


@only_1_3
@pytest.mark.parametrize(
    ("release", "is_supported"),
    [
        ("1.2.0", False),
        ("1.2.1", True),
        ("1.3.0rc20", False),
        ("1.3.0rc29", True),
        ("1.3.1", True),
        ("1.4.0rc1", False),
    ],
)
def test_the_doctor_warns_of_an_unsupported_release(line, monkeypatch, release, is_supported):
    monkeypatch.setattr(metadata, "version", lambda _: release)
    monkeypatch.setattr("worker.engines.external.definition.import_fault", lambda _: None)
    findings = engine_definition("trtllm").diagnose_installation()
    assert any(f"{release} is not supported" in str(each) for each in findings) != is_supported


def test_an_fp8_checkpoint_makes_auto_mean_fp8(model):
    pools = (
        {"tensor_parallel": 12},
        {"kv_dtype": "fp8", "speculation": SpeculationSettings("ngram")},
    )
    with pytest.raises(SetupError, match="kv_dtype differs"):
        check(model, *pools)
    quantisation = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (model / "hf_quant_config.json").write_text(json.dumps(quantisation))
    check(model, *pools)


def test_a_shared_gpu_needs_a_pool_size(model):
    with pytest.raises(SetupError, match="needs kv_cache_tokens"):
        check(model, {"kv_cache_tokens": None}, gpus=0.5)


@pytest.mark.parametrize(
    ("built", "message"),
    [
        ({"max_seq_len": 2048}, "max_context_tokens is 4096, .* max_seq_len 2048"),
        ({"max_batch_size": 8}, "max_sequences is 16"),
        ({"max_num_tokens": 32}, "step_tokens is 64"),
        ({"mapping": {"tp_size": 2}}, "tensor_parallel is 1, .* for 2"),
        ({"plugins": {"tokens_per_block": 64}}, "block_tokens is 16"),
        ({"plugins": {"use_paged_context_fmha": False}}, "--use_paged_context_fmha"),
    ],
)
def test_a_built_folders_limits_are_checked(model, tmp_path, built, message):
    pool = {"engine_dir": save_built_folder(tmp_path / "built", **built)}
    with pytest.raises(SetupError, match=message):
        check(model, pool, pool)


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        ({"tensor_parallel": 4, "expert_parallel": 3}, "expert_parallel"),
        ({"tensor_parallel": 4, "gpus_per_worker": 2}, "gpus_per_worker"),
        ({"speculation": {"method": "eagle3"}}, "needs a `model`"),
        ({"speculation": {"method": "ngram", "model": "a/b"}}, "takes no `model`"),
        ({"adapters": {"": "a/b"}}, "adapters"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(pool, message):
    with pytest.raises(SetupError, match=message):
        parse_config({"pools": {"decode": pool}})


def test_a_pool_knows_its_gpus_and_the_keys_that_need_this_engine():
    pool = PoolSettings("decode", tensor_parallel=4, pipeline_parallel=2, step_tokens=64)
    assert pool.parallel_gpus == 8
    assert trtllm_only_keys(pool) == ["tensor_parallel", "pipeline_parallel"]


def test_the_examples_pass_for_a_model_of_their_shape(tmp_path):
    shape = {"num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 32}
    model = save_weightless_model(tmp_path, **shape)
    assert len(EXAMPLES) == 2
    for path in EXAMPLES:
        pools = read_config(path).pools
        check(model, *({k: getattr(p, k) for k in trtllm_only_keys(p)} for p in pools.values()))


def test_the_checks_import_neither_torch_nor_the_library():
    program = "import sys, worker.engines.trtllm.definition; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "tensorrt_llm"} & set(imported)
