"""Whether a worker's weights and KV fit its GPUs. A library does its own sizing only
after it has loaded the model, so this is an estimate."""

from pathlib import Path

from huggingface_hub import HfApi

from protocol.model import WEIGHT_FILES
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.finding import Finding
from worker.settings import EngineSpec

_GIB = 1 << 30
# A guess at the CUDA context, NCCL, activations and graphs.
_WORKING_BYTES = 4 * _GIB


def check_memory_fit(
    topic: str, spec: EngineSpec, gpu_bytes: int, buffer_bytes: int, *, splits_heads: bool
) -> Finding:
    """`buffer_bytes` is the size of the library's transfer buffers on a GPU, if it has any."""
    pool, checkpoint = spec.pool, CheckpointInfo.read(spec.model.folder())
    if not (all_weight_bytes := _weight_bytes(spec)):
        detail = "the size of the weights is unknown"
        return Finding("warn", topic, detail, "download the model, then run this again")
    weight_bytes = all_weight_bytes // pool.parallel_gpus
    kv_tokens = pool.kv_cache_tokens or spec.max_context_tokens
    kv_bytes = checkpoint.kv_bytes_per_gpu(spec, kv_tokens, splits_heads=splits_heads)
    needed_bytes = weight_bytes + buffer_bytes + kv_bytes + _WORKING_BYTES
    buffers = f", transfer buffers {buffer_bytes / _GIB:.1f}" if buffer_bytes else ""
    detail = (
        f"each GPU needs about {needed_bytes / _GIB:.1f} GiB (weights {weight_bytes / _GIB:.1f}, "
        f"KV for {kv_tokens} tokens {kv_bytes / _GIB:.1f}{buffers}) "
        f"and has {gpu_bytes / _GIB:.1f}"
    )
    if needed_bytes <= gpu_bytes:
        return Finding("ok", topic, detail)
    if weight_bytes + _WORKING_BYTES >= gpu_bytes:
        return Finding("fail", topic, detail, "raise tensor_parallel or use a quantised checkpoint")
    remedy = "lower max_context_tokens or kv_cache_tokens, set kv_dtype, or raise tensor_parallel"
    return Finding("fail", topic, detail, remedy)


def _weight_bytes(spec: EngineSpec) -> int:
    """0 if the files are not here, and the hub does not tell."""
    if spec.pool.engine_dir:
        return sum(path.stat().st_size for path in Path(spec.pool.engine_dir).glob("*.engine"))
    if spec.model.revision:
        try:
            info = HfApi().model_info(
                spec.model.name, revision=spec.model.revision, files_metadata=True, timeout=10
            )
        except Exception:  # the hub's client passes on those of its HTTP library
            pass
        else:
            files = [each for each in info.siblings or () if "/" not in each.rfilename]
            return sum(f.size or 0 for f in files if Path(f.rfilename).match(WEIGHT_FILES[0]))
    return sum(path.stat().st_size for path in spec.model.folder().glob(WEIGHT_FILES[0]))
