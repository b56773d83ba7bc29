"""What two vLLM workers must agree on to exchange KV. Their tensor parallelism may differ."""

from protocol.worker_pb2 import KvLayout
from worker.engines.external.checkpoint import CheckpointInfo
from worker.settings import EngineSpec

_SHAPING_ARGS = ("attention_backend", "disable_hybrid_kv_cache_manager", "hf_overrides")


def kv_layout(spec: EngineSpec, checkpoint: CheckpointInfo) -> KvLayout:
    """Each detail is named after the key that sets it, so that a mismatch names the key."""
    pool = spec.pool
    details: dict[str, str] = {"weights": spec.weights, "quantization": spec.quantization}
    if speculation := pool.speculation:
        parts = (speculation.method, speculation.model, speculation.draft_tokens)
        details["speculation"] = " ".join(str(part) for part in parts if part)
    for key in _SHAPING_ARGS:
        if key in pool.engine_args:
            details[f"engine_args.{key}"] = str(pool.engine_args[key])
    return KvLayout(
        engine="vllm",
        model=spec.model.name,
        revision=spec.model.revision,
        kv_dtype=checkpoint.kv_dtype(spec),
        block_tokens=spec.block_tokens,
        details=details,
    )
