"""The experts of one mixture-of-experts layer."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from worker.engines.builtin.linear import UnquantizedLinear


class Routing(NamedTuple):
    experts: Tensor  # [row, choice]: the numbers of a row's experts, which are all different
    weights: Tensor  # [row, choice], in float32


class Experts(Protocol):
    """Made from two stacks of weights, which is the form that grouped matrix kernels take.

    `gate_up` is [expert, 2 x intermediate, hidden], with the gate's rows first, and `down` is
    [expert, hidden, intermediate]. One call does all the work that depends on the routing, so an
    implementation that never reads the routing on the host can be captured in a CUDA graph.
    """

    def __call__(self, rows: Tensor, routing: Routing) -> Tensor:
        """For each row, the weighted sum of its experts' outputs. An expert may have no rows."""


class LoopedExperts:
    """For the CPU. It runs one expert after another, and reads only the weights of chosen ones."""

    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        self._gate_up = [UnquantizedLinear.packed(matrix) for matrix in gate_up]
        self._down = [UnquantizedLinear.packed(matrix) for matrix in down]

    def __call__(self, rows: Tensor, routing: Routing) -> Tensor:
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
                gate, up = self._gate_up[expert](own_rows).chunk(2, dim=1)
                out = self._down[expert](silu(gate).mul_(up))
                total.index_add_(0, members[expert], out * weights[expert])
        return total.to(rows.dtype)
