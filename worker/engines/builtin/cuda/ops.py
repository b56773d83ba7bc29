"""The forward pass's operations, on Triton kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda import attention, fused, rotation
from worker.engines.builtin.cuda.packer import Packer
from worker.engines.builtin.cuda.step import Step
from worker.engines.builtin.cuda.tiling import Tiling
from worker.engines.builtin.kv_pool import KvPool
from worker.engines.builtin.linear import Scaled


class TritonOps:
    def __init__(
        self,
        model: Architecture,
        pool: KvPool,
        kv_scales: Sequence[tuple[float, float]],
        rotations: Tensor,
        tiling: Tiling,
        packer: Packer,
    ) -> None:
        self._model = model
        self._kv_by_layer = pool.values.unbind(1)
        self._kv_scales = kv_scales if pool.is_fp8 else [(1.0, 1.0)] * model.layers
        self._rotations = rotations
        self._tiling = tiling
        self._packer = packer

    def embed(self, tokens: Tensor, table: Tensor) -> tuple[Scaled, Tensor]:
        rows = torch.nn.functional.embedding(tokens, table)
        if (multiplier := self._model.multipliers.embedding) != 1:
            rows *= multiplier
        return Scaled(torch.zeros_like(rows)), rows

    def add_norm(self, update: Scaled, residual: Tensor, weight: Tensor, fp8: bool) -> Scaled:
        eps, multiplier = self._model.norm_eps, self._model.multipliers.residual
        return fused.add_norm(update, residual, weight, eps, fp8, multiplier)

    def attend(
        self, qkv: Scaled, qk_norm: Tensor | None, layer: int, step: Step, fp8: bool
    ) -> Scaled:
        model, kv, scales = self._model, self._kv_by_layer[layer], self._kv_scales[layer]
        rotated = rotation.rotate_and_store(
            qkv, qk_norm, model.norm_eps, self._rotations, step.rows, kv, scales
        )
        out = qkv.values.new_empty(len(rotated), model.heads * model.head_dim)
        attention.attend(
            *(rotated, kv, out, scales, model.windows[layer], step, self._tiling, self._packer),
            score_scale=model.multipliers.attention,
        )
        return fused.quantize(out) if fp8 else Scaled(out)

    def silu_mul(self, gate_up: Scaled, fp8: bool) -> Scaled:
        return fused.silu_mul(gate_up, fp8)
