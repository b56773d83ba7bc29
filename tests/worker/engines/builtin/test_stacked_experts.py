"""Checkpoints that hold all of a layer's experts in one tensor."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.fp8_blocks import QWEN_QUANTIZATION, quantize_blocks
from tests.worker.engines.builtin.helpers import make_spec, one_line_error, write_config
from tests.worker.engines.builtin.test_fp8 import compressed_tensors, last_logits
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.expert_weights import load_experts
from worker.engines.builtin.linear import FP8
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.weight_sources import Checkpoint

GRANITE = "model.layers.0.block_sparse_moe.input_linear.weight"
FUSED = "model.layers.0.block_sparse_moe.experts.gate_up_proj"


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
def test_fused_experts_give_the_logits_of_the_published_layout(tiny, tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    fused, published = (last_logits(BuiltinRunner(make_spec(f))) for f in (tmp_path, tiny(family)))
    assert torch.equal(fused, published)


def load_gate_up(folder, stated, tensors, shape):
    write_config(folder, model_type="granitemoe", quantization_config=stated)
    save_file(tensors, folder / "model.safetensors")
    gate_up, _ = Architecture.read(folder).experts.tensors("model.layers.0")
    stack = load_experts(Checkpoint(folder), gate_up, shape, torch.empty(0), False)
    assert stack.is_fp8
    return torch.stack([stack.matrix(expert, torch.float32) for expert in range(shape[0])])


@pytest.mark.parametrize("name", [GRANITE, FUSED])
@pytest.mark.parametrize("scale_shape", [(), (3,), (3, 1, 1), (3, 2, 1), (3, 32), (3, 32, 1)])
def test_an_fp8_stack_keeps_its_values_and_scales(tmp_path, name, scale_shape):
    values, scales = torch.randn(3, 32, 16).to(FP8), torch.rand(scale_shape) + 0.5
    tensors = {name: values, f"{name}_scale": scales}
    by_row = scales.flatten().repeat_interleave(3 * 32 // scales.numel()).view(3, 32, 1)
    loaded = load_gate_up(tmp_path, compressed_tensors(), tensors, (3, 32, 16))
    assert torch.equal(loaded, values.float() * by_row)


@pytest.mark.parametrize(("width", "most_error"), [(128, 0), (48, 0.04)])
def test_an_fp8_stack_may_be_scaled_in_blocks(tmp_path, width, most_error):
    torch.manual_seed(0)
    halves = torch.randn(6, width, 256) * torch.arange(1, 7).view(6, 1, 1)
    values, scales = map(torch.stack, zip(*map(quantize_blocks, halves), strict=True))
    shape = (3, 2 * width, 256)
    expected = (values.float() * scales.repeat_interleave(128, dim=2)).view(shape)
    tensors = {FUSED: values.view(shape), f"{FUSED}_scale_inv": scales.view(3, 2, 2)}
    loaded = load_gate_up(tmp_path, QWEN_QUANTIZATION, tensors, shape)
    assert (loaded - expected).norm() <= most_error * expected.norm()


@pytest.mark.parametrize("scale_shape", [(4, 32, 1), (3, 5, 1), (3, 1, 16), (3, 2, 16)])
def test_scales_that_do_not_fit_the_stack_are_refused_by_name(tmp_path, scale_shape):
    tensors = {GRANITE: torch.ones(3, 32, 16).to(FP8), f"{GRANITE}_scale": torch.ones(scale_shape)}
    with one_line_error(r"input_linear\.weight is FP8, but has no scale"):
        load_gate_up(tmp_path, compressed_tensors(), tensors, (3, 32, 16))
