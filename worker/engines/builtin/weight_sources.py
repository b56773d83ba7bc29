"""Where parameters come from: a safetensors checkpoint, or a seed."""

import math
import struct
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from protocol.errors import SetupError
from protocol.model import read_model_json
from worker.engines.builtin.hashing import random_bits

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Bounds the temporaries of making a large random tensor.
_SLAB_VALUES = 2**23


class WeightSource(Protocol):
    def fill(self, name: str, out: Tensor) -> None:
        """Write the parameter that transformers calls `name` into `out`, or raise SetupError."""


class Checkpoint:
    """One safetensors file, or the shards that an index names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: dict[str, str] | None = None
        if (folder / _SINGLE_FILE).exists():
            return
        if not (folder / _INDEX_FILE).exists():
            raise SetupError(f"the model has no {_SINGLE_FILE} or {_INDEX_FILE} in {folder}")
        shards = read_model_json(folder / _INDEX_FILE).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise SetupError(f"{folder / _INDEX_FILE} has no weight_map from tensors to files")
        self._shards = shards

    def fill(self, name: str, out: Tensor) -> None:
        tensor = self._read(name)
        if tensor.dtype not in _FLOAT_TYPES:
            raise SetupError(
                f"the checkpoint's {name} is {tensor.dtype}; "
                "the builtin engine cannot run quantised weights"
            )
        if tensor.shape != out.shape:
            raise SetupError(
                f"the checkpoint's {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(out.shape)}"
            )
        out.copy_(tensor)
        if not all(extreme.isfinite() for extreme in out.aminmax()):
            raise SetupError(f"the checkpoint's {name} holds NaN or infinity as {out.dtype}")

    def _read(self, name: str) -> Tensor:
        missing = SetupError(f"the checkpoint in {self._folder} has no tensor {name}")
        file_name = _SINGLE_FILE if self._shards is None else self._shards.get(name)
        if file_name is None:
            raise missing
        path = self._folder / file_name
        try:
            # Mapped for one tensor at a time, so that the file's pages never add up here.
            with safe_open(path, framework="pt") as file:
                names = file.keys()
                if name not in names:
                    raise missing
                tensor: Tensor = file.get_tensor(name)
                return tensor
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read {path}: {error}") from None


class RandomWeights:
    """Uniform values that depend on a parameter's name alone, whatever the device."""

    def fill(self, name: str, out: Tensor) -> None:
        if name.endswith("norm.weight"):
            out.fill_(1)
            return
        # A variance of 1 / fan-in keeps each product's output about as large as its input.
        bound = math.sqrt(3 / out.shape[-1])
        for slab, values in enumerate(torch.split(out.view(-1), _SLAB_VALUES)):
            key = struct.unpack("<2i", xxhash.xxh64_digest(name.encode(), seed=slab))
            counters = torch.arange(len(values), dtype=torch.int32, device=out.device)
            values.copy_(random_bits(counters, *key).float() * (bound / 2**31))
