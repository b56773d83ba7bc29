"""FP8: checkpoints as their tools write them, and the emulation against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.tiny_models import reference_logits
from tests.support.workers import random_prompt
from tests.worker.engines.builtin.helpers import (
    GREEDY,
    KERNEL_DEVICE,
    ON_GPU,
    make_spec,
    one_line_error,
    relative_error,
    write_config,
)
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.small_matmul import is_tuned_for
from worker.engines.builtin.linear import FP8, Fp8Linear, Scaled, quantize
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.sizing import Footprint
from worker.engines.paged.runner import Chunk

PROMPTS = [random_prompt(length) for length in range(1, 12)]
FLOAT8 = {"type": "float", "num_bits": 8}
KEPT = "model.layers.1.mlp.down_proj"


def compressed_tensors(strategy="channel", activations=FLOAT8, **more):
    group = {"weights": FLOAT8 | {"strategy": strategy}, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | more


def export(source, folder, tool, kv=False):
    """Returns each quantised module's weight, as the file stands for it."""
    shutil.copytree(source, folder)
    tensors, weights = load_file(folder / "model.safetensors"), {}
    for module in [name.removesuffix(".weight") for name in tensors if "proj.weight" in name]:
        if module == KEPT:
            continue
        weight = tensors[f"{module}.weight"].abs()
        scale = (weight.max() if tool == "modelopt" else weight.amax(1, keepdim=True)) / 448
        tensors[f"{module}.weight"] = (tensors[f"{module}.weight"] / scale).to(FP8)
        tensors[f"{module}.weight_scale"], tensors[f"{module}.input_scale"] = scale, torch.ones(1)
        weights[module] = tensors[f"{module}.weight"].float() * scale
    for kind, scale in {"k": 0.5, "v": 0.25}.items() if kv else ():
        name = f"{kind}_proj.{kind}_scale" if tool == "modelopt" else f"{kind}_scale"
        tensors[f"model.layers.1.self_attn.{name}"] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors")
    if tool == "modelopt":
        stated = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8" if kv else None}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    else:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = compressed_tensors(kv_cache_scheme=FLOAT8 if kv else None)
        (folder / "config.json").write_text(json.dumps(config))
    return weights


def last_logits(runner):
    tables = [[3 * n, 3 * n + 1, 3 * n + 2] for n in range(len(PROMPTS))]
    return runner.logits([Chunk(p, 0, t, GREEDY) for p, t in zip(PROMPTS, tables, strict=True)])


@pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
def test_a_checkpoint_runs_as_transformers_does_with_the_same_rounding(tiny, tmp_path, tool):
    def round_input(_, inputs):
        scales = inputs[0].abs().amax(-1, keepdim=True) / 448
        return (inputs[0] / scales).clamp(-448, 448).to(FP8).float() * scales

    peer = AutoModelForCausalLM.from_pretrained(tiny("qwen2")).requires_grad_(False)
    for module, weight in export(tiny("qwen2"), tmp_path / "fp8", tool).items():
        peer.get_submodule(module).weight.copy_(weight)
        peer.get_submodule(module).register_forward_pre_hook(round_input)
    runner = BuiltinRunner(make_spec(tmp_path / "fp8"))
    expected = torch.stack([peer(torch.tensor([each])).logits[0, -1] for each in PROMPTS])
    # One value that rounds the other way spoils its prompt, so most must match, not all.
    assert ((last_logits(runner) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 1e-4
    assert [layer.mlp.down.is_fp8 for layer in runner.weights.layers] == [True, False]
    assert runner.precision.kv_dtype == "float32"


@pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
def test_a_checkpoints_kv_scales_are_used(tiny, tmp_path, tool):
    export(tiny("llama"), tmp_path / "fp8", tool, kv=True)
    runner = BuiltinRunner(make_spec(tmp_path / "fp8"))
    assert (runner.memory.values.dtype, runner.weights.kv_scales) == (FP8, [(1, 1), (0.5, 0.25)])
    expected = torch.stack([reference_logits(tiny("llama"), each)[-1] for each in PROMPTS])
    assert relative_error(last_logits(runner), expected) < 0.25


def test_quantising_at_load_stays_near_and_halves_the_memory(tiny):
    fp8 = {"quantization": "fp8", "pool": {"kv_dtype": "fp8"}}
    runner = BuiltinRunner(make_spec(tiny("llama"), gpus=0.2 * ON_GPU, **fp8))
    expected = torch.stack([reference_logits(tiny("llama"), each)[-1] for each in PROMPTS])
    assert 0.02 < relative_error(last_logits(runner), expected) < 0.25
    model = Architecture.read(tiny("llama"))
    small, large = (Footprint.of(make_spec(tiny("llama"), gpus=1, **k), model) for k in (fp8, {}))
    assert 2 * small.block_bytes == large.block_bytes
    assert large.weight_bytes - small.weight_bytes == model.linear_parameter_count


def product_error(rows, weight, dtype):
    rows, weight = quantize(rows), quantize(weight)
    on_device = [Scaled(*(t.to(KERNEL_DEVICE) for t in each[:2])) for each in (rows, weight)]
    out = Fp8Linear(on_device[1], None, dtype).multiply(on_device[0]).plain(torch.float32)
    expected = rows.plain(torch.float64) @ weight.plain(torch.float64).T
    return relative_error(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("count", [1, 37])
def test_a_product_is_that_of_the_values_that_it_stands_for(dtype, count):
    torch.manual_seed(0)
    assert product_error(torch.randn(count, 4096), torch.randn(64, 4096), dtype) < 1e-2


@pytest.mark.parametrize("count", [1, 37])
def test_a_product_of_the_largest_values_is_right_in_float16(request, count):
    # The kernel for a few rows adds up short segments, which lose less than cuBLAS's one long sum.
    if ON_GPU and (count > 1 or not is_tuned_for(KERNEL_DEVICE)):
        reason = "cuBLAS's fast accumulation is 2% off here"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert product_error(torch.ones(count, 4096), torch.ones(64, 4096), torch.float16) < 1e-2


@pytest.mark.parametrize(
    "stated",
    [
        compressed_tensors(strategy="group"),
        compressed_tensors(activations=None),
        {"quant_method": "fp8", "weight_block_size": [128, 0]},
        {"quant_method": "fp8", "weight_block_size": "128"},
        {"quant_method": "fp8", "fmt": "e5m2"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"},
        compressed_tensors(transform_config={"config_groups": {"v": {"type": "hadamard"}}}),
        "int4",
    ],
)
def test_other_schemes_are_refused(tmp_path, stated):
    with one_line_error("cannot run a checkpoint quantised with .*; it supports FP8"):
        Architecture.read(write_config(tmp_path, quantization_config=stated))


@pytest.mark.parametrize("scale", [None, torch.ones(3, 3), torch.tensor(float("nan"))])
def test_a_weight_with_no_usable_scale_is_refused_by_name(tiny, tmp_path, scale):
    export(tiny("llama"), tmp_path / "fp8", "modelopt")
    tensors = load_file(path := tmp_path / "fp8" / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight_scale"] = scale
    save_file({name: each for name, each in tensors.items() if each is not None}, path)
    with one_line_error(r"layers\.0\.mlp\.up_proj\.weight (is FP8, but|holds NaN)"):
        BuiltinRunner(make_spec(tmp_path / "fp8"))
