"""The shape of Llama-3.3-70B, with weights and KV in FP8 as in NVIDIA's checkpoint."""

from pathlib import Path
from typing import Any

from benchmarks import llama_8b
from cluster.config.file import parse_config
from cluster.config.schema import Config

CONFIG = llama_8b.CONFIG | {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "FP8",
        "kv_cache_quant_algo": "FP8",
    },
}


def configuration(folder: Path, **keys: Any) -> Config:
    """Writes the model's config.json into `folder`."""
    return parse_config({"model": str(llama_8b.write_config(folder, CONFIG)), **keys})
