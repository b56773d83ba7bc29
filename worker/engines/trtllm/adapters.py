"""A pool's LoRA adapters, in the library's terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh32_intdigest

from protocol.errors import SetupError
from worker.engines.adapter_files import AdapterFiles, find_adapters
from worker.settings import EngineSpec

_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}


@dataclass(frozen=True)
class LibraryAdapter:
    # From Baton's id alone: it is part of a block's identity, so all pools must agree on it.
    id: int
    folder: Path
    rank: int
    modules: frozenset[str]


def load_adapters(spec: EngineSpec) -> dict[str, LibraryAdapter]:
    adapters = {files.id: _load(files) for files in find_adapters(spec)}
    if len({adapter.id for adapter in adapters.values()}) < len(adapters):
        raise SetupError("adapters: two names have the same hash; rename one")
    return adapters


def lora_config(adapters: Mapping[str, LibraryAdapter], most_loaded: int) -> dict[str, Any]:
    """A mapping, as the class has moved between releases. `lora_dir` takes only one adapter."""
    modules = {module for adapter in adapters.values() for module in adapter.modules}
    return {
        "lora_target_modules": sorted(_MODULES[module] for module in modules),
        "trtllm_modules_to_hf_modules": {theirs: ours for ours, theirs in _MODULES.items()},
        "max_lora_rank": max(adapter.rank for adapter in adapters.values()),
        "max_loras": min(len(adapters), most_loaded),
        "max_cpu_loras": len(adapters),
    }


def _load(files: AdapterFiles) -> LibraryAdapter:
    name, config = files.name, files.config
    targets = config.get("target_modules")
    # A string is a pattern, which may match any of them.
    names = targets if isinstance(targets, list) else _MODULES
    modules = frozenset(each.rpartition(".")[2] for each in names)
    if unknown := modules - _MODULES.keys():
        raise SetupError(
            f"adapters.{name} changes {min(unknown)}; only {', '.join(_MODULES)} are supported"
        )
    return LibraryAdapter(
        xxh32_intdigest(files.id.encode()) // 2 + 1, files.folder, files.rank, modules
    )
