"""Loads one matrix of all of a layer's experts into a stack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worker.engines.builtin.experts import ExpertStack
from worker.engines.builtin.families.family import ExpertTensors
from worker.engines.builtin.linear import FP8, quantize
from worker.engines.builtin.weight_sources import StoredFp8, WeightSource

# The block that Qwen uses, which is the one that the kernels take.
_BLOCK_SIDE = 128
# Bounds the float32 temporaries of quantising.
_SLAB_VALUES = 2**24


def load_experts(
    source: WeightSource,
    tensors: ExpertTensors,
    shape: tuple[int, int, int],
    like: Tensor,
    to_fp8: bool,
) -> ExpertStack:
    """`shape` is [expert, output, input]. An expert's matrices have equal shares of its outputs.

    The stack is on the device of `like` and, unless it is in FP8, in its dtype.
    """
    experts, outputs, inputs = shape
    is_fused = source.holds(tensors.fused)
    names = [tensors.fused] if is_fused else tensors.each(experts)
    part_shape: tuple[int, ...]
    if is_fused or tensors.is_stacked:
        part_shape = shape
        stored = source.fp8_stack(names[0], shape)
    else:
        part_shape = (outputs // len(tensors.published), inputs)
        stored = _all_fp8(source, names, part_shape)
    if stored:
        return _as_stored([part.to(like.device) for part in stored], shape)
    parts = like.new_empty(len(names), *part_shape)
    for name, part in zip(names, parts, strict=True):
        source.fill(name, part)
    return _quantized(parts.view(shape)) if to_fp8 else ExpertStack(parts.view(shape))


def _all_fp8(
    source: WeightSource, names: Sequence[str], shape: tuple[int, int]
) -> list[StoredFp8] | None:
    """None unless every one of the matrices is stored in FP8."""
    parts = []
    for name in names:
        if (part := source.fp8(name, shape)) is None:
            return None
        parts.append(part)
    return parts


def _as_stored(parts: Sequence[StoredFp8], shape: tuple[int, int, int]) -> ExpertStack:
    experts, _, inputs = shape
    if all(map(_has_whole_blocks, parts)):
        values, scales, _ = zip(*parts, strict=True)
        scale_columns = inputs // _BLOCK_SIDE
    else:
        values, scales, _ = zip(*(part.by_channel() for part in parts), strict=True)
        scale_columns = 1
    return ExpertStack(
        torch.cat(values).view(shape), torch.cat(scales).view(experts, -1, scale_columns)
    )


def _has_whole_blocks(part: StoredFp8) -> bool:
    is_whole = not any(size % _BLOCK_SIDE for size in part.values.shape)
    return is_whole and part.block == (_BLOCK_SIDE, _BLOCK_SIDE)


def _quantized(stack: Tensor) -> ExpertStack:
    rows = stack.flatten(0, 1)
    values, scales = (
        torch.empty_like(rows, dtype=FP8),
        rows.new_empty(len(rows), dtype=torch.float32),
    )
    slab_rows = max(1, _SLAB_VALUES // rows.shape[1])
    for first in range(0, len(rows), slab_rows):
        slab = slice(first, first + slab_rows)
        quantized = quantize(rows[slab])
        assert quantized.row_scales is not None
        values[slab], scales[slab] = quantized.values, quantized.row_scales
    return ExpertStack(values.view_as(stack), scales.view(len(stack), -1, 1))
