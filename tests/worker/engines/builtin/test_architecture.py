import subprocess
import sys

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.support.tiny_models import FAMILIES, save_tiny_model
from tests.worker.engines.builtin.helpers import one_line_error, write_config
from worker.engines.builtin.architecture import Architecture


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("flag", [False, True])
def test_parameter_count_is_the_checkpoints(tmp_path, family, flag):
    save_tiny_model(tmp_path, family, tie_word_embeddings=flag, attention_bias=flag, mlp_bias=flag)
    tensors = load_file(tmp_path / "model.safetensors").values()
    assert Architecture.read(tmp_path).parameter_count == sum(t.numel() for t in tensors)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_absent_key_means_what_it_does_to_transformers(tmp_path, family):
    write_config(tmp_path, model_type=family, num_attention_heads=32, num_key_value_heads=...)
    sparse = Architecture.read(tmp_path)
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert Architecture.read(tmp_path) == sparse


def test_kv_values_follow_an_explicit_head_dim(tmp_path):
    assert Architecture.read(write_config(tmp_path, head_dim=24)).kv_values_per_token == 192


def test_both_forms_of_rope_configuration_agree(tmp_path):
    old = {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}
    new = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}
    rope = Architecture.read(write_config(tmp_path, **old)).rope
    assert (rope.rope_type, rope.rope_theta, rope.factor) == ("linear", 500, 2)
    assert Architecture.read(write_config(tmp_path, **new)).rope == rope


@pytest.mark.parametrize(
    ("family", "overrides", "windows"),
    [
        ("llama", {}, (None, None)),
        ("mistral", {}, (8, 8)),
        ("mistral", {"sliding_window": None}, (None, None)),
        ("qwen2", {"max_window_layers": 0}, (None, None)),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, (None, 8)),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, (8, None)),
    ],
)
def test_windows(tmp_path, family, overrides, windows):
    write_config(tmp_path, model_type=family, **({"sliding_window": 8} | overrides))
    assert Architecture.read(tmp_path).windows == windows


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": ...}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3.*qwen3_moe.*engine: .*trtllm"),
        ({"num_local_experts": 8}, "llama model with experts"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, r"\(9\) is more than its 8 experts"),
        ({"model_type": "granitemoe", "num_local_experts": 0}, "num_local_experts"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"vocab_size": "512"}, "vocab_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "between layers"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, overrides, cause):
    with one_line_error(cause):
        Architecture.read(write_config(tmp_path, **overrides))


@pytest.mark.parametrize(("module", "absent"), [("sizing", "torch"), ("runner", "triton")])
def test_imports_without(module, absent):
    code = f"import sys; sys.modules[{absent!r}] = None; import worker.engines.builtin.{module}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
