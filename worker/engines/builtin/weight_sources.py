"""Where parameters come from: a safetensors checkpoint, or a seed."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, cast

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from protocol.errors import SetupError
from protocol.model import read_model_json
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.hashing import random_bits
from worker.engines.builtin.linear import FP8, Scaled, quantize
from worker.engines.builtin.quantization import read_quantization

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Bounds the temporaries of making a large random tensor.
_SLAB_VALUES = 2**23
# A file is mapped anew after this much of it was read, so that its pages never add up here. Mapping
# it for each tensor would be slow, as a shard of small experts has a header of thousands of them.
_MAPPED_BYTES = 2**28
# Random attention averages its context. At full strength it makes all of a sequence's hidden states
# alike within a few layers, and a router then sends them all to the same experts.
_ATTENTION_GAIN_BESIDE_EXPERTS = 0.02


class StoredFp8(NamedTuple):
    values: Tensor
    # [row, 1] or, with a `block`, one for each block. The last blocks may be cut short.
    scales: Tensor
    block: tuple[int, int] | None = None

    def to(self, device: torch.device) -> "StoredFp8":
        return StoredFp8(self.values.to(device), self.scales.to(device), self.block)

    def plain(self) -> Tensor:
        scales = self.scales
        for dim, side in enumerate(self.block or ()):
            scales = scales.repeat_interleave(side, dim).narrow(dim, 0, self.values.shape[dim])
        return self.values.float() * scales

    def by_channel(self) -> Scaled:
        """With a scale for each row. Values that were scaled in blocks are rounded once more."""
        return quantize(self.plain()) if self.block else Scaled(self.values, self.scales[:, 0])


class WeightSource(Protocol):
    def holds(self, name: str) -> bool:
        """Whether a tensor is stored under that name."""

    def fill(self, name: str, out: Tensor) -> None:
        """Write the parameter that transformers calls `name` into `out`, or raise SetupError."""

    def fp8(self, name: str, shape: tuple[int, int]) -> StoredFp8 | None:
        """A weight as it is stored, if that is in FP8."""

    def fp8_stack(self, name: str, shape: tuple[int, int, int]) -> list[StoredFp8] | None:
        """Likewise for [expert, output, input], as matrices that hold its rows in order."""

    def scale(self, name: str) -> float | None:
        """None if there is none of that name."""


class _MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.read_bytes = 0
        # Its methods have no type annotations.
        self._file = cast(Any, safe_open(path, framework="pt"))
        self._names = set(self._file.keys())

    def read(self, name: str) -> Tensor | None:
        if name not in self._names:
            return None
        tensor: Tensor = self._file.get_tensor(name)
        self.read_bytes += tensor.nbytes
        return tensor


class Checkpoint:
    """One safetensors file, or the shards that an index names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._block = read_quantization(folder, read_model_json(folder / "config.json")).block
        self._mapped: _MappedFile | None = None
        self._shards: dict[str, str] | None = None
        if (folder / _SINGLE_FILE).exists():
            return
        if not (folder / _INDEX_FILE).exists():
            raise SetupError(f"the model has no {_SINGLE_FILE} or {_INDEX_FILE} in {folder}")
        shards = read_model_json(folder / _INDEX_FILE).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise SetupError(f"{folder / _INDEX_FILE} has no weight_map from tensors to files")
        self._shards = shards

    def holds(self, name: str) -> bool:
        return self._read(name) is not None

    def fill(self, name: str, out: Tensor) -> None:
        tensor = self._require(name, out.shape)
        if tensor.dtype == FP8:
            tensor = self._scaled(name, tensor, self._scales(name)).plain()
        elif tensor.dtype not in _FLOAT_TYPES:
            raise SetupError(
                f"the checkpoint's {name} is {tensor.dtype}; "
                "the builtin engine cannot run weights that are quantised to that type"
            )
        out.copy_(tensor)
        if not all(extreme.isfinite() for extreme in out.aminmax()):
            raise SetupError(f"the checkpoint's {name} holds NaN or infinity as {out.dtype}")

    def fp8(self, name: str, shape: tuple[int, int]) -> StoredFp8 | None:
        if (scales := self._scales(name)) is None:
            return None
        tensor = self._require(name, shape)
        return self._scaled(name, tensor, scales) if tensor.dtype == FP8 else None

    def fp8_stack(self, name: str, shape: tuple[int, int, int]) -> list[StoredFp8] | None:
        if (scales := self._scales(name)) is None:
            return None
        if (values := self._require(name, shape)).dtype != FP8:
            return None
        experts, outputs, inputs = shape
        if scales.numel() == 1:
            scales = scales.view(1).expand(experts)
        if len(scales) != experts:
            raise SetupError(
                f"the checkpoint's {name} is FP8, but has no scales for each of its {experts} "
                f"experts: its scales have the shape {list(scales.shape)}"
            )
        # transformers scales the gate and the up projection apart, even if one block covers both.
        is_one_block = self._block is None or outputs <= self._block[0]
        if is_one_block and scales.shape[1:2] == (2,) and outputs % 2 == 0:
            values = values.view(2 * experts, -1, inputs)
            scales = scales.reshape(2 * experts, 1, -1)
        return [self._scaled(name, *each) for each in zip(values, scales, strict=True)]

    def scale(self, name: str) -> float | None:
        """Of several, such as one for each head, the largest: it fits them all."""
        if (tensor := self._read(name)) is None:
            return None
        if not tensor.numel() or not 0 < (scale := float(tensor.float().max())) < math.inf:
            raise SetupError(f"the checkpoint's {name} is not a positive number")
        return scale

    def _scales(self, name: str) -> Tensor | None:
        # Despite its name, Qwen's and DeepSeek's weight_scale_inv multiplies the values too.
        scales = self._read(f"{name}_scale")
        return self._read(f"{name}_scale_inv") if scales is None else scales

    def _scaled(self, name: str, values: Tensor, scales: Tensor | None) -> StoredFp8:
        if scales is None or values.dim() != 2:
            raise SetupError(f"the checkpoint's {name} is FP8, but is not a matrix with scales")
        # Both of FP8's NaNs have all seven low bits set.
        if (values.view(torch.uint8) & 0x7F).max() == 0x7F or not scales.float().isfinite().all():
            raise SetupError(f"the checkpoint's {name} holds NaN or infinity")
        expected = "the tensor or for each row"
        if block := self._block:
            blocks = [-(-size // side) for size, side in zip(values.shape, block, strict=True)]
            if list(scales.shape) == blocks:
                return StoredFp8(values, scales.float(), block)
            expected = f"each block of {block[0]} by {block[1]}"
        if scales.numel() != 1 and scales.shape not in ((len(values),), (len(values), 1)):
            raise SetupError(
                f"the checkpoint's {name} is FP8, but has no scale for {expected}: "
                f"its scales have the shape {list(scales.shape)}"
            )
        return StoredFp8(values, scales.float().view(-1, 1).expand(len(values), 1))

    def _require(self, name: str, shape: Sequence[int]) -> Tensor:
        if (tensor := self._read(name)) is None:
            raise SetupError(f"the checkpoint in {self._folder} has no tensor {name}")
        if list(tensor.shape) != list(shape):
            raise SetupError(
                f"the checkpoint's {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def _read(self, name: str) -> Tensor | None:
        file_name = _SINGLE_FILE if self._shards is None else self._shards.get(name)
        if file_name is None:
            return None
        path = self._folder / file_name
        try:
            file = self._mapped
            if file is None or file.path != path or file.read_bytes > _MAPPED_BYTES:
                file = self._mapped = _MappedFile(path)
            return file.read(name)
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read {path}: {error}") from None


@dataclass(frozen=True)
class RandomWeights:
    """Uniform values that depend on a parameter's name alone, whatever the device."""

    attention_gain: float = 1

    @classmethod
    def of(cls, model: Architecture) -> Self:
        return cls(_ATTENTION_GAIN_BESIDE_EXPERTS if model.experts else 1)

    def holds(self, name: str) -> bool:
        return False

    def fp8(self, name: str, shape: tuple[int, int]) -> StoredFp8 | None:
        return None

    def fp8_stack(self, name: str, shape: tuple[int, int, int]) -> list[StoredFp8] | None:
        return None

    def scale(self, name: str) -> float | None:
        return None

    def fill(self, name: str, out: Tensor) -> None:
        if name.endswith("norm.weight"):
            out.fill_(1)
            return
        # A variance of 1 / fan-in keeps each layer's output about as large as its input.
        bound = math.sqrt(3 / out.shape[-1])
        if name.endswith("o_proj.weight"):
            bound *= self.attention_gain
        for slab, values in enumerate(torch.split(out.view(-1), _SLAB_VALUES)):
            key = struct.unpack("<2i", xxhash.xxh64_digest(name.encode(), seed=slab))
            counters = torch.arange(len(values), dtype=torch.int32, device=out.device)
            values.copy_(random_bits(counters, *key).float() * (bound / 2**31))
