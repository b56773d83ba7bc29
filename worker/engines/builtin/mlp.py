"""The second half of a decoder layer: one gated MLP, or a mixture of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from worker.engines.builtin.experts import Experts, Routing
from worker.engines.builtin.families.family import ExpertLayout
from worker.engines.builtin.linear import Linear, Scaled, UnquantizedLinear

# Applies a linear layer to rows, together with each row's LoRA adapter.
Multiply = Callable[[Linear, Scaled], Scaled]


class Activation(Protocol):
    def silu_mul(self, gate_up: Scaled, fp8: bool) -> Scaled:
        """SiLU of each row's first half, times its second half."""


class Mlp(Protocol):
    @property
    def is_fp8(self) -> bool:
        """Whether the rows that it takes must come from `quantize`."""

    @property
    def linears(self) -> dict[str, Linear]:
        """Those that an adapter can change, by their names in `Architecture.linears`."""

    def __call__(
        self, rows: Scaled, ops: Activation, multiply: Multiply, padding: Tensor | None
    ) -> Scaled: ...


@dataclass(frozen=True)
class DenseMlp:
    gate_up: Linear
    down: Linear

    @property
    def is_fp8(self) -> bool:
        return self.gate_up.is_fp8

    @property
    def linears(self) -> dict[str, Linear]:
        return {"gate_up": self.gate_up, "down": self.down}

    def __call__(
        self, rows: Scaled, ops: Activation, multiply: Multiply, padding: Tensor | None
    ) -> Scaled:
        return multiply(self.down, ops.silu_mul(multiply(self.gate_up, rows), self.down.is_fp8))


@dataclass(frozen=True)
class SparseMlp:
    """A router chooses a few experts for each row. No shape here depends on what it chooses."""

    router: UnquantizedLinear
    experts: Experts
    layout: ExpertLayout
    is_fp8 = False

    @property
    def linears(self) -> dict[str, Linear]:
        return {}

    def __call__(
        self, rows: Scaled, ops: Activation, multiply: Multiply, padding: Tensor | None
    ) -> Scaled:
        probabilities = self.router(rows.values).softmax(dim=1, dtype=torch.float32)
        weights, chosen = probabilities.topk(self.layout.per_token, dim=1)
        if self.layout.renormalize:
            weights /= weights.sum(dim=1, keepdim=True)
        return Scaled(self.experts(rows.values, Routing(chosen, weights)))
