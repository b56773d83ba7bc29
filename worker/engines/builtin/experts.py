"""The experts of one mixture-of-experts layer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from worker.engines.builtin.linear import UnquantizedLinear, quantize


class Routing(NamedTuple):
    experts: Tensor  # [row, choice]: the numbers of a row's experts, which are all different
    weights: Tensor  # [row, choice], in float32


class ExpertStack(NamedTuple):
    """One matrix of every expert. In `gate_up`, the gate's outputs come first."""

    values: Tensor  # [expert, output, input]
    # For FP8: [expert, output, 1] with a scale for each channel, or one for each whole block.
    scales: Tensor | None = None

    @property
    def is_fp8(self) -> bool:
        return self.scales is not None

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        """What that expert's values stand for."""
        values = self.values[expert]
        if self.scales is None:
            return values
        scales = self.scales[expert]
        blocks = values.float().view(
            len(scales), -1, scales.shape[1], values.shape[1] // scales.shape[1]
        )
        return (blocks * scales[:, None, :, None]).view_as(values).to(dtype)


class _ExpertLinears:
    """A linear layer for each expert. FP8 is emulated: the same values, in the model's dtype."""

    def __init__(self, stack: ExpertStack, dtype: torch.dtype) -> None:
        self._is_fp8 = stack.is_fp8
        self._linears = [
            UnquantizedLinear.packed(stack.matrix(expert, dtype))
            for expert in range(len(stack.values))
        ]

    def __call__(self, expert: int, rows: Tensor) -> Tensor:
        return self._linears[expert](quantize(rows).plain(rows.dtype) if self._is_fp8 else rows)


class LoopedExperts:
    """For the CPU. It runs one expert after another, and reads only the weights of chosen ones."""

    def __init__(self, gate_up: ExpertStack, down: ExpertStack, dtype: torch.dtype) -> None:
        self._gate_up = _ExpertLinears(gate_up, dtype)
        self._down = _ExpertLinears(down, dtype)

    def __call__(self, rows: Tensor, routing: Routing) -> Tensor:
        """For each row, the weighted sum of its experts' outputs. An expert may have no rows."""
        chosen = routing.experts.flatten()
        by_expert = chosen.argsort(stable=True)
        counts = chosen.bincount().tolist()
        members = (by_expert // routing.experts.shape[1]).split_with_sizes(counts)
        weights = routing.weights.flatten()[by_expert, None].split_with_sizes(counts)
        # A row's terms are added in the order of its experts, whatever else is in the batch.
        total = torch.zeros_like(rows, dtype=torch.float32)
        for expert, count in enumerate(counts):
            if count:
                own_rows = rows.index_select(0, members[expert])
                gate, up = self._gate_up(expert, own_rows).chunk(2, dim=1)
                out = self._down(expert, silu(gate).mul_(up))
                total.index_add_(0, members[expert], out * weights[expert])
        return total.to(rows.dtype)
