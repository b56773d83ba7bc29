"""What two TensorRT-LLM workers must agree on to exchange KV."""

from protocol.worker_pb2 import KvLayout
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.layout import library_layout
from worker.settings import EngineSpec

_SHAPING_ARGS = (
    "cache_transceiver_config.transceiver_runtime",
    "kv_cache_config.max_attention_window",
)


def kv_layout(spec: EngineSpec, checkpoint: CheckpointInfo) -> KvLayout:
    details = {"engine_dir": "set"} if spec.pool.engine_dir else {}
    speculation = spec.pool.speculation
    # Every method but ngram has layers of its own in the KV cache.
    if speculation and speculation.method == "ngram":
        speculation = None
    return library_layout(spec, checkpoint, details, speculation, _SHAPING_ARGS)
