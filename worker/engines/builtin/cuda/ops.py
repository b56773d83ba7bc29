"""The forward pass's operations, on Triton kernels."""

from torch import Tensor

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda import attention, fused
from worker.engines.builtin.cuda.step import Step
from worker.engines.builtin.kv_pool import KvPool


class TritonOps:
    def __init__(
        self, model: Architecture, pool: KvPool, rotations: Tensor, tiling: attention.Tiling
    ) -> None:
        self._model = model
        self._kv_by_layer = pool.values.unbind(1)
        self._rotations = rotations
        self._tiling = tiling

    def add_norm(self, update: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        return fused.add_norm(update, residual, weight, self._model.norm_eps)

    def attend(self, qkv: Tensor, qk_norm: Tensor | None, layer: int, step: Step) -> Tensor:
        kv = self._kv_by_layer[layer]
        fused.rotate_and_store(qkv, qk_norm, self._model.norm_eps, self._rotations, step.rows, kv)
        return attention.attend(qkv, kv, self._model.windows[layer], step, self._tiling)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return fused.silu_mul(gate_up)
