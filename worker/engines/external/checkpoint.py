"""What a checkpoint's JSON files say about its shape and precision, whatever its architecture."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from protocol.errors import SetupError
from protocol.model import EXPERT_COUNT_KEYS, read_model_json
from worker.settings import EngineSpec

_RECURRENT_KEYS = (
    "state_size",
    "hybrid_override_pattern",
    "mamba_d_state",
    "ssm_state_size",
    "linear_num_value_heads",
    "linear_attn_config",
)
# NVFP4 has an 8-bit scale for every 16 values.
_KV_VALUE_BYTES = {"float32": 4, "fp8": 1, "nvfp4": 0.5625}
# GPT-2, BLOOM, MPT, DBRX, ChatGLM and their kin have names of their own for these.
_OTHER_NAMES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
}


@dataclass(frozen=True)
class CheckpointInfo:
    layers: int
    heads: int
    kv_heads: int
    # For one token in one layer.
    kv_values: int
    # 0 for a dense model.
    experts: int
    dtype: str
    # In lower case, such as "fp8", "nvfp4" or "w4a16_awq"; empty if there is none.
    quantisation: str
    kv_quantisation: str
    # Whether some layers keep a state in place of KV, as in Mamba and its hybrids.
    has_recurrent_state: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_model_json(folder / "config.json")
        config |= config.get("text_config") or {}
        if "state_size" in config:
            # A state-space model has no attention.
            config.setdefault("num_attention_heads", 1)
        for key, others in _OTHER_NAMES.items():
            config.setdefault(key, next((config[each] for each in others if each in config), None))
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise SetupError(f"{folder / 'config.json'} has no valid {key}")
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        kv_values = 2 * kv_heads * (config.get("head_dim") or config["hidden_size"] // heads)
        if config.get("kv_lora_rank"):
            # Latent attention keeps one vector for all heads.
            kv_heads, kv_values = 1, config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)
        # NVIDIA's Model Optimizer writes a file of its own; other tools extend config.json.
        exported = read_model_json(folder / "hf_quant_config.json", required=False)
        quantised = exported.get("quantization") or config.get("quantization_config") or {}
        return cls(
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=kv_heads,
            kv_values=kv_values,
            experts=next((config[key] for key in EXPERT_COUNT_KEYS if config.get(key)), 0),
            dtype=config.get("dtype") or config.get("torch_dtype") or "bfloat16",
            quantisation=(
                quantised.get("quant_algo") or quantised.get("quant_method") or ""
            ).lower(),
            kv_quantisation=(quantised.get("kv_cache_quant_algo") or "").lower(),
            has_recurrent_state=any(config.get(key) for key in _RECURRENT_KEYS),
        )

    def kv_dtype(self, spec: EngineSpec) -> str:
        if spec.pool.kv_dtype != "auto":
            return spec.pool.kv_dtype
        return self.kv_quantisation or (self.dtype if spec.dtype == "auto" else spec.dtype)

    def kv_bytes_per_gpu(self, spec: EngineSpec, tokens: int, *, splits_heads: bool = True) -> int:
        """Heads are copied, not split, once there are more GPUs than KV heads."""
        layers = -(-self.layers // spec.pool.pipeline_parallel)
        shares = min(spec.pool.tensor_parallel, self.kv_heads) if splits_heads else 1
        values = tokens * layers * self.kv_values / shares
        return int(values * _KV_VALUE_BYTES.get(self.kv_dtype(spec), 2))
