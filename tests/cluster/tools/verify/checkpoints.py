"""Copies of a checkpoint with other weights."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def save_altered(source, folder, alter):
    """`alter` maps each projection's matrix, in float32, to the one that replaces it."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(source / "model.safetensors")
    for name in sorted(weights):
        if name.endswith("proj.weight"):
            weights[name] = alter(weights[name].float()).to(weights[name].dtype)
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def noise(share):
    """Adds seeded noise, of this share of a matrix's own spread."""
    generator = torch.Generator().manual_seed(0)
    return lambda w: w + share * w.std() * torch.randn(w.shape, generator=generator)


def as_fp8(values, dim=None):
    """Rounded to E4M3, with one scale for the whole tensor or one along `dim`."""
    scale = values.abs().amax(dim, keepdim=True).float().clamp(min=1e-12) / 448
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)
