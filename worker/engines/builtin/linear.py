"""Linear layers, in the model's dtype or in FP8.

An FP8 matmul runs with constant scales, which is cuBLAS's fastest kind. Each token's and each
channel's own scale is applied by the kernel that reads the result, which costs it nothing. A row's
result then needs no calibration, and does not depend on the other rows. A few rows go to a Triton
kernel instead, which applies the scales itself.
"""

import platform
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Keeps a row of zeros from dividing by zero.
LEAST_PEAK = 1e-12
# Keeps the sums of any matmul of FP8 values within float16.
_SUM_SCALE = 2.0**-16
_CAN_PACK = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
# The number of rows for which oneDNN chooses its layout. Any number can then use it.
_USUAL_ROWS = 16
# oneDNN keeps about a megabyte of code for each shape that it has seen, so it is shown few.
_SLAB_ROWS = (1, 2, 4, 8, 12, 16, 24, *range(32, 129, 16))


class Scaled(NamedTuple):
    """A row for each token. What it stands for is `values`, times whichever scales it has."""

    values: Tensor
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None

    def plain(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.row_scales is None:
            return self.values
        values = self.values.float() * self.row_scales[:, None]
        if self.column_scales is not None:
            values *= self.column_scales
        return values.to(dtype or self.values.dtype)

    def take(self, rows: Tensor) -> "Scaled":
        # As bytes, since few of torch's kernels take FP8.
        values = self.values.view(torch.uint8).index_select(0, rows).view(self.values.dtype)
        row_scales = None if self.row_scales is None else self.row_scales.index_select(0, rows)
        return Scaled(values, row_scales, self.column_scales)


class Linear(Protocol):
    @property
    def weight(self) -> Tensor: ...

    @property
    def is_fp8(self) -> bool:
        """Whether the rows that it takes must come from `quantize`."""

    def multiply(self, rows: Scaled) -> Scaled: ...

    def multiply_gated(self, rows: Scaled) -> Scaled | None:
        """The product after `silu_mul`, in FP8. None unless one kernel does both for these rows."""


@dataclass(frozen=True, eq=False)
class UnquantizedLinear:
    weight: Tensor
    bias: Tensor | None = None
    is_fp8 = False

    @classmethod
    def packed(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        """On a CPU, BLAS rearranges the weights at each call, which takes most of a small step."""
        if _CAN_PACK and weight.is_cpu and weight.dtype == torch.float32:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        return cls(weight, bias)

    def __call__(self, rows: Tensor) -> Tensor:
        # The output head is in no CUDA graph, so warming up compiles its kernel for one row only.
        if len(rows) == 1 and (out := self._times_few(rows)) is not None:
            return out
        if not self.weight.is_mkldnn:
            return torch.nn.functional.linear(rows, self.weight, self.bias)
        if len(rows) > _SLAB_ROWS[-1]:
            return torch.cat(
                [self._times_packed(slab) for slab in torch.split(rows, _SLAB_ROWS[-1])]
            )
        return self._times_packed(rows)

    def _times_packed(self, slab: Tensor) -> Tensor:
        count = len(slab)
        if padding := _SLAB_ROWS[bisect_left(_SLAB_ROWS, count)] - count:
            slab = torch.nn.functional.pad(slab, (0, 0, 0, padding))
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            slab, self.weight, self.bias, "none", [], ""
        )
        return out[:count] if padding else out

    def multiply(self, rows: Scaled) -> Scaled:
        out = self._times_few(rows.values)
        return Scaled(self(rows.values) if out is None else out)

    def multiply_gated(self, rows: Scaled) -> None:
        return None

    def _times_few(self, rows: Tensor) -> Tensor | None:
        return _small_matmul(rows, self.weight, rows.dtype) if self.bias is None else None


class Fp8Linear:
    """On a CPU it is emulated: the same values, multiplied in float32."""

    is_fp8 = True

    def __init__(self, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> None:
        assert weight.row_scales is not None
        self.weight = weight.values if weight.values.is_cuda else weight.values.to(dtype)
        self._weight_scales = weight.row_scales
        self._scales = weight.row_scales / _SUM_SCALE
        self._bias = bias
        self._dtype = dtype
        self._constants = [self._scales.new_tensor(each) for each in (_SUM_SCALE, 1)]

    def multiply(self, rows: Scaled) -> Scaled:
        out = self._product(rows)
        return out if self._bias is None else Scaled(out.plain().add_(self._bias))

    def multiply_gated(self, rows: Scaled) -> Scaled | None:
        if not self.weight.is_cuda or self._bias is not None:
            return None
        # CPU builds of torch come without Triton.
        from worker.engines.builtin.cuda import fused, gated_matmul
        from worker.engines.builtin.cuda.small_matmul import is_tuned_for

        device = self.weight.device
        if len(rows.values) < gated_matmul.LEAST_ROWS or not is_tuned_for(device):
            return None
        weight = Scaled(self.weight, self._weight_scales)
        programs = torch.cuda.get_device_properties(device).multi_processor_count
        return fused.quantize(gated_matmul.gated_matmul(rows, weight, programs))

    def _product(self, rows: Scaled) -> Scaled:
        assert rows.row_scales is not None
        scales = (rows.row_scales, self._weight_scales)
        if (out := _small_matmul(rows.values, self.weight, self._dtype, scales)) is not None:
            return Scaled(out)
        if self.weight.is_cuda:
            first, second = self._constants
            sums = torch._scaled_mm(
                rows.values,
                self.weight.T,
                first,
                second,
                out_dtype=self._dtype,
                use_fast_accum=True,
            )
        else:
            sums = (rows.values.float() @ self.weight.float().T * _SUM_SCALE).to(self._dtype)
        return Scaled(sums, rows.row_scales, self._scales)


def _small_matmul(
    rows: Tensor, weight: Tensor, dtype: torch.dtype, scales: tuple[Tensor, Tensor] | None = None
) -> Tensor | None:
    """The product, if the Triton kernel for a few rows suits it."""
    if not weight.is_cuda:
        return None
    # CPU builds of torch come without Triton.
    from worker.engines.builtin.cuda.small_matmul import choose_tiling, is_tuned_for, small_matmul

    tiling = choose_tiling(len(rows), weight) if is_tuned_for(weight.device) else None
    return small_matmul(rows, weight, tiling, dtype, scales) if tiling else None


def quantize(rows: Tensor) -> Scaled:
    """To FP8, with a scale for each row."""
    rows = rows.float()
    scales = rows.abs().amax(dim=1).clamp_(min=LEAST_PEAK) / FP8_MAX
    return Scaled(to_fp8(rows / scales[:, None]), scales)


def to_fp8(values: Tensor) -> Tensor:
    """The type has no infinity: what overflowed would become NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)
