"""The base definition for an engine that wraps another project's inference library."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from worker.engines.definition import EngineDefinition
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.gpu_checks import check_nvlink, check_precision
from worker.engines.external.parallelism import check_parallelism
from worker.engines.finding import Finding
from worker.engines.interface import EngineInfo
from worker.settings import EngineSpec


class ExternalDefinition(EngineDefinition):
    """Such a library spreads a model over GPUs, has arguments of its own, and transfers KV itself.

    A subclass adds to `options`, and calls `super()` from the checks that it extends.
    """

    options = frozenset({"tensor_parallel", "pipeline_parallel", "expert_parallel", "engine_args"})
    gpu_use = "required"
    transfers_kv_itself = True

    def splits_heads(self, spec: EngineSpec) -> bool:
        """False under data-parallel attention, where every GPU has all the attention heads."""
        return True

    def kv_bytes_per_token(self, spec: EngineSpec, info: EngineInfo) -> int:
        checkpoint = CheckpointInfo.read(spec.model.folder())
        return checkpoint.kv_bytes_per_gpu(spec, 1) * spec.pool.parallel_gpus

    def check_model(self, folder: Path) -> None:
        CheckpointInfo.read(folder)

    def check_pool(self, spec: EngineSpec) -> None:
        checkpoint = CheckpointInfo.read(spec.model.folder())
        check_parallelism(spec.pool, checkpoint, splits_heads=self.splits_heads(spec))

    def diagnose_pool(
        self, topic: str, spec: EngineSpec, free_gpu_bytes: Mapping[int, int]
    ) -> Iterator[Finding]:
        if spec.gpus and free_gpu_bytes:
            checkpoint = CheckpointInfo.read(spec.model.folder())
            yield from check_precision(topic, spec, checkpoint, free_gpu_bytes.keys())
            yield from check_nvlink(topic, spec, free_gpu_bytes.keys())
