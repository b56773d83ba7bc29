"""Writes FP8 checkpoints with a scale for each block, in the form that Qwen publishes."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from worker.engines.builtin.linear import FP8_MAX, to_fp8

_SIDE = 128
QWEN_QUANTIZATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [_SIDE, _SIDE],
}


def quantize_blocks(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix in FP8, and its blocks' scales."""
    weight = weight.float()
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], _SIDE, ceil_mode=True)[0] / FP8_MAX
    return to_fp8(weight / _for_each_value(scales, weight.shape)), scales


def quantize_checkpoint(source: Path, folder: Path) -> dict[str, torch.Tensor]:
    """Copies a model of one file. Returns each quantised weight, as the copy stands for it."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors, weights = load_file(source / "model.safetensors"), {}
    for name in [each for each in tensors if each.endswith("proj.weight")]:
        values, scales = quantize_blocks(tensors[name])
        tensors[name], tensors[f"{name}_scale_inv"] = values, scales
        weights[name] = values.float() * _for_each_value(scales, values.shape)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = QWEN_QUANTIZATION
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def _for_each_value(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.kron(scales, scales.new_ones(_SIDE, _SIDE))[: shape[0], : shape[1]]
