"""The second half of a decoder layer: one gated MLP, or a mixture of them."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from worker.engines.builtin.experts import ExpertStack, LoopedExperts, Routing
from worker.engines.builtin.families.family import ExpertLayout
from worker.engines.builtin.linear import Linear, Scaled, UnquantizedLinear


class Lora(Protocol):
    """The LoRA adapters of a step's rows."""

    def changes(self, linear: Linear) -> bool: ...

    def multiply(self, linear: Linear, rows: Scaled) -> Scaled:
        """Apply a linear layer to rows, together with each row's adapter."""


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
        self, rows: Scaled, ops: Activation, lora: Lora, padding: Tensor | None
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

    def __call__(self, rows: Scaled, ops: Activation, lora: Lora, padding: Tensor | None) -> Scaled:
        can_fuse = self.down.is_fp8 and not lora.changes(self.gate_up)
        gated = self.gate_up.multiply_gated(rows) if can_fuse else None
        if gated is None:
            gated = ops.silu_mul(lora.multiply(self.gate_up, rows), self.down.is_fp8)
        return lora.multiply(self.down, gated)


class SparseMlp:
    """A router chooses a few experts for each row. `GroupedMlp` takes its place on a GPU."""

    # The router needs the rows as they are, so the experts quantise them.
    is_fp8 = False

    def __init__(
        self, router: Tensor, gate_up: ExpertStack, down: ExpertStack, layout: ExpertLayout
    ) -> None:
        self._router = UnquantizedLinear.packed(router)
        self._experts = LoopedExperts(gate_up, down, router.dtype)
        self._layout = layout

    @property
    def linears(self) -> dict[str, Linear]:
        return {}

    def __call__(self, rows: Scaled, ops: Activation, lora: Lora, padding: Tensor | None) -> Scaled:
        probabilities = self._router(rows.values).softmax(dim=1, dtype=torch.float32)
        weights, chosen = probabilities.topk(self._layout.per_token, dim=1)
        if self._layout.renormalize:
            weights /= weights.sum(dim=1, keepdim=True)
        return Scaled(self._experts(rows.values, Routing(chosen, weights)))
