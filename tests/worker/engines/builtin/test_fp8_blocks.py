"""FP8 checkpoints with a scale for each block of a weight, as Qwen publishes them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.fp8_blocks import QWEN_QUANTIZATION, quantize_checkpoint
from tests.support.tiny_models import reference_logits, save_tiny_model
from tests.worker.engines.builtin.helpers import ON_GPU, make_spec, one_line_error
from tests.worker.engines.builtin.test_fp8 import FLOAT8, PROMPTS, compressed_tensors, last_logits
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.expert_weights import load_experts
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.weight_sources import Checkpoint

# Every expert is chosen, since rounding may otherwise tip the choice between two of them.
MOE = {"hidden_size": 256, "num_experts": 3, "num_experts_per_tok": 3}


def save_in_blocks(folder, family, **shape):
    """Returns the folder of the FP8 checkpoint, and the weights that it stands for."""
    source = save_tiny_model(folder / "source", family, **shape)
    return folder / "fp8", quantize_checkpoint(source, folder / "fp8")


@pytest.mark.parametrize("gpus", [0, 0.2] if ON_GPU else [0])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3", {"hidden_size": 272}),
        ("qwen3_moe", MOE | {"moe_intermediate_size": 128}),
        ("qwen3_moe", MOE | {"moe_intermediate_size": 144}),
    ],
    ids=["dense", "experts in whole blocks", "experts in blocks that are cut short"],
)
def test_it_stays_near_the_model_that_it_was_made_from(tmp_path, family, shape, gpus):
    folder, _ = save_in_blocks(tmp_path, family, **shape)
    logits = last_logits(BuiltinRunner(make_spec(folder, gpus=gpus))).cpu()
    expected = torch.stack([reference_logits(tmp_path / "source", each)[-1] for each in PROMPTS])
    assert 0.02 < ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.25


@pytest.mark.parametrize(("width", "most_error"), [(256, 0), (144, 0.03)])
def test_experts_are_loaded_exactly_if_their_blocks_are_whole(tmp_path, width, most_error):
    folder, weights = save_in_blocks(tmp_path, "qwen3_moe", moe_intermediate_size=width, **MOE)
    tensors, _ = Architecture.read(folder).experts.tensors("model.layers.0")
    stack = load_experts(Checkpoint(folder), tensors, (3, 2 * width, 256), torch.empty(0), False)
    expected = torch.cat([weights[each.format(expert=2)] for each in tensors.published])
    assert (stack.matrix(2, torch.float32) - expected).norm() <= most_error * expected.norm()


def test_compressed_tensors_names_the_same_things_otherwise(tmp_path):
    folder, _ = save_in_blocks(tmp_path, "qwen3", hidden_size=272)
    expected = last_logits(BuiltinRunner(make_spec(folder)))
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.removesuffix("_inv"): each.clone() for name, each in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    stated = compressed_tensors("block", FLOAT8 | {"strategy": "group", "group_size": 128})
    stated["config_groups"]["group_0"]["weights"]["block_structure"] = [128, 128]
    restate(folder, stated)
    assert torch.equal(last_logits(BuiltinRunner(make_spec(folder))), expected)


def test_scales_that_do_not_fit_the_stated_block_are_refused_by_name(tmp_path):
    folder, _ = save_in_blocks(tmp_path, "qwen3", hidden_size=272)
    restate(folder, QWEN_QUANTIZATION | {"weight_block_size": [64, 64]})
    with one_line_error(r"q_proj\.weight is FP8.*each block of 64 by 64.*shape \[1, 3\]"):
        BuiltinRunner(make_spec(folder))


def restate(folder, stated):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
