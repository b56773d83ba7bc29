"""What two TensorRT-LLM workers must agree on to exchange KV. Parallel degrees may differ."""

from protocol.worker_pb2 import KvLayout
from worker.engines.external.checkpoint import CheckpointInfo
from worker.settings import EngineSpec


def kv_layout(spec: EngineSpec, checkpoint: CheckpointInfo) -> KvLayout:
    """Each detail is named after the key that sets it, so that a mismatch names the key."""
    pool = spec.pool
    details: dict[str, str] = {"weights": spec.weights}
    if pool.engine_dir:
        details["engine_dir"] = "set"
    # Every method but ngram has layers of its own in the KV cache.
    if (speculation := pool.speculation) and speculation.method != "ngram":
        parts = (speculation.method, speculation.model, speculation.draft_tokens)
        details["speculation"] = " ".join(str(part) for part in parts if part)
    for section, key in (
        ("cache_transceiver_config", "transceiver_runtime"),
        ("kv_cache_config", "max_attention_window"),
    ):
        if (value := pool.engine_args.get(section, {}).get(key)) is not None:
            details[f"engine_args.{section}.{key}"] = str(value)
    return KvLayout(
        engine="trtllm",
        model=spec.model.name,
        revision=spec.model.revision,
        kv_dtype=checkpoint.kv_dtype(spec),
        block_tokens=spec.block_tokens,
        details=details,
    )
