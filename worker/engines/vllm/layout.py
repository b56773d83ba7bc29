"""What two vLLM workers must agree on to exchange KV."""

from protocol.worker_pb2 import KvLayout
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.layout import library_layout
from worker.settings import EngineSpec

_SHAPING_ARGS = (
    "attention_backend",
    "disable_hybrid_kv_cache_manager",
    "hf_overrides",
    "quantization",
)


def kv_layout(spec: EngineSpec, checkpoint: CheckpointInfo) -> KvLayout:
    details = {"quantization": spec.quantization}
    return library_layout(spec, checkpoint, details, spec.pool.speculation, _SHAPING_ARGS)
