"""A pool's LoRA adapters, in the library's terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from xxhash import xxh32_intdigest

from protocol.errors import SetupError
from protocol.model import read_model_json
from worker.engines.trtllm.library import one_line

_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
# Room on the GPU is set aside for this many; the others wait in host memory.
_MAX_GPU_ADAPTERS = 8


@dataclass(frozen=True)
class Adapter:
    # From the name alone: the id is part of a block's identity, so all pools must agree on it.
    id: int
    folder: Path
    rank: int
    modules: frozenset[str]


def fetch_folder(source: str, key: str) -> Path:
    """A folder as it is, or a hub repository once it has downloaded."""
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(snapshot_download(source))
    except (OSError, ValueError) as error:
        raise SetupError(
            f"{key}: {source} is neither a folder nor on the hub ({one_line(error)})"
        ) from None


def load_adapters(sources: Mapping[str, str]) -> dict[str, Adapter]:
    adapters = {name: _load(name, source) for name, source in sources.items()}
    if len({adapter.id for adapter in adapters.values()}) < len(adapters):
        raise SetupError("adapters: two names have the same hash; rename one")
    return adapters


def lora_config(adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    """A mapping, as the class has moved between releases. `lora_dir` takes only one adapter."""
    modules = {module for adapter in adapters.values() for module in adapter.modules}
    return {
        "lora_target_modules": sorted(_MODULES[module] for module in modules),
        "trtllm_modules_to_hf_modules": {theirs: ours for ours, theirs in _MODULES.items()},
        "max_lora_rank": max(adapter.rank for adapter in adapters.values()),
        "max_loras": min(len(adapters), _MAX_GPU_ADAPTERS),
        "max_cpu_loras": len(adapters),
    }


def _load(name: str, source: str) -> Adapter:
    folder = fetch_folder(source, f"adapters.{name}")
    config = read_model_json(folder / "adapter_config.json", required=False)
    if not isinstance(config.get("r"), int):
        raise SetupError(f"adapters.{name}: {folder} has no adapter_config.json with a rank `r`")
    targets = config.get("target_modules")
    # A string is a pattern, which may match any of them.
    names = targets if isinstance(targets, list) else _MODULES
    modules = frozenset(each.rpartition(".")[2] for each in names)
    if unknown := modules - _MODULES.keys():
        raise SetupError(
            f"adapters.{name} changes {min(unknown)}; only {', '.join(_MODULES)} are supported"
        )
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    return Adapter(xxh32_intdigest(name.encode()) // 2 + 1, folder, rank, modules)
