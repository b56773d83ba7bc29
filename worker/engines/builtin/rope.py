"""The rotation that RoPE gives each position."""

import math

import torch
from torch import Tensor

from worker.engines.builtin.architecture import Rope


def rotation_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim] in float32: each row holds its cosines, then its sines."""
    # Angles are float32, as in training: at far positions their rounding is part of the model.
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_dim, 2) / head_dim)
    kept = _unscaled_share(rope, frequencies)
    frequencies = kept * frequencies + (1 - kept) * frequencies / rope.factor
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _magnitude(rope)


def _unscaled_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """Every scaling blends each frequency (share 1) with that frequency over `factor` (share 0)."""
    trained_positions = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = trained_positions / (2 * math.pi / frequencies)
        band = rope.high_freq_factor - rope.low_freq_factor
        return ((turns - rope.low_freq_factor) / max(band, 1e-9)).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        # The pairs that turn `beta` times over the trained length.
        first, last = (
            pairs * math.log(trained_positions / (2 * math.pi * beta), rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, 0 if rope.rope_type == "linear" else 1)


def _magnitude(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth
