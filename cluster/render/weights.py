"""Refuses GPUs that the model's weights alone would overfill, before any node is paid for."""

import math
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import model_info

from cluster.config.schema import Config
from cluster.render.groups import NodeGroup
from protocol.errors import SetupError
from protocol.model import WEIGHT_FILES, read_model_json
from worker.engines.registry import required_engine

_HUB_TIMEOUT_S = 5
_GIB = 1 << 30
# By Ray's names. Where cards of one name differ, the largest.
_GPU_GIB = {
    "L4": 24,
    "A10G": 24,
    "L40S": 48,
    "A100-40G": 40,
    "A100-80G": 80,
    "A100": 80,
    "H100": 94,
    "H200": 141,
    "B200": 192,
}


def weight_bytes(config: Config) -> int | None:
    """On a GPU, where float32 is halved. None if neither a folder here nor the hub tells."""
    try:
        if (folder := Path(config.model).expanduser()).is_dir():
            sizes = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
            described = read_model_json(folder / "config.json")
            is_float32 = "float32" in (described.get("dtype"), described.get("torch_dtype"))
        else:
            info = model_info(
                config.model, revision=config.revision, files_metadata=True, timeout=_HUB_TIMEOUT_S
            )
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
            counts = info.safetensors.parameters if info.safetensors else {}
            is_float32 = 2 * counts.get("F32", 0) > sum(counts.values())
    except Exception:  # the hub's client passes on those of its HTTP library
        return None
    total = sum(size for name, size in sizes.items() if fnmatch(name, WEIGHT_FILES[0]))
    return (total // 2 if is_float32 else total) or None


def weight_bytes_by_pool(
    config: Config, measure: Callable[[Config], int | None]
) -> dict[str, int | None]:
    sizes_bytes: dict[str, int | None] = {}
    for model in config.by_model().values():
        sizes_bytes |= dict.fromkeys(model.pools, measure(model))
    return sizes_bytes


def check_weights_fit(
    config: Config, group: NodeGroup, accelerator: str | None, sizes_bytes: dict[str, int | None]
) -> None:
    gpu_gib = _GPU_GIB.get(accelerator or "", math.inf)
    for name, pool in group.pools.items():
        gpus, engine = pool.gpus_per_worker, required_engine(pool.engine or config.engine, pool)
        size_bytes = sizes_bytes[name]
        if size_bytes and gpus and engine.needs_weights and size_bytes >= gpus * gpu_gib * _GIB:
            raise SetupError(
                f"{config.pool_key(name)}: the weights take {size_bytes / _GIB:.0f} GiB, which "
                f"{gpus:g} {accelerator} cannot hold: choose a larger accelerator, "
                "or raise tensor_parallel"
            )
