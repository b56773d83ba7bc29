"""Copies to the model's device that do not wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of `host`. torch keeps the pinned staging buffer until the copy is done."""
    if device.type == "cpu":
        return host
    return host.pin_memory().to(device, non_blocking=True)


def upload_indices(indices: Sequence[int], device: torch.device) -> Tensor:
    return upload(torch.tensor(indices, dtype=torch.int64), device)
