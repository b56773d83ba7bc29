"""Copies to the GPU that do not wait for it."""

import torch
from torch import Tensor


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of `host`. torch keeps the pinned staging buffer until the copy is done."""
    if device.type == "cpu":  # Under Triton's interpreter.
        return host
    return host.pin_memory().to(device, non_blocking=True)
