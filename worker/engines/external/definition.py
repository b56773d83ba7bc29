"""The base definition for an engine that wraps another project's inference library."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from kvtransfer.settings import TransferSettings
from protocol.errors import SetupError
from worker.engines.definition import EngineDefinition
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.gpu_checks import check_nvlink, check_precision
from worker.engines.external.import_check import import_fault
from worker.engines.external.memory_fit import check_memory_fit
from worker.engines.external.parallelism import check_parallelism
from worker.engines.finding import Finding
from worker.engines.interface import EngineInfo
from worker.engines.text_models import check_generates_text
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

    def transfer_buffer_bytes(self, spec: EngineSpec) -> int:
        """The size of the library's transfer buffers on each GPU, beside its cache."""
        return 0

    def kv_bytes_per_token(self, spec: EngineSpec, info: EngineInfo) -> int:
        checkpoint = CheckpointInfo.read(spec.model.folder())
        if not self.splits_heads(spec):
            per_stage = checkpoint.kv_bytes_per_gpu(spec, 1, splits_heads=False)
            return per_stage * spec.pool.pipeline_parallel
        return checkpoint.kv_bytes_per_gpu(spec, 1) * spec.pool.parallel_gpus

    def check_model(self, folder: Path) -> None:
        """Which architectures a library has is left to it, and shows when a worker starts."""
        check_generates_text(folder)
        CheckpointInfo.read(folder)

    def check_pool(self, spec: EngineSpec) -> None:
        checkpoint = CheckpointInfo.read(spec.model.folder())
        check_parallelism(spec.pool, checkpoint, splits_heads=self.splits_heads(spec))
        if 0 < spec.gpus < 1 and not spec.pool.kv_cache_tokens:
            raise SetupError(
                "a worker that shares a GPU needs kv_cache_tokens, or it takes all free memory"
            )

    def check_worker(self, spec: EngineSpec, transfer: TransferSettings) -> None:
        """The checks that a worker repeats on its own node, before it imports the library."""
        if transfer.transport == "grpc":
            raise SetupError(
                f"transfer.transport is grpc, but engine {self.name} moves KV over NIXL"
            )
        self.check_installed()
        self.check_model(spec.model.folder())
        self.check_pool(spec)

    def pairing_fault(self, ours: EngineSpec, theirs: EngineSpec) -> str | None:
        low, high = sorted(
            s.pool.tensor_parallel if self.splits_heads(s) else 1 for s in (ours, theirs)
        )
        if high % low:
            return f"tensor_parallel {high} is not a multiple of {low}"
        for name, source in ours.pool.adapters.items():
            if theirs.pool.adapters.get(name, source) != source:
                return f"adapters.{name} differs"
        return None

    def diagnose_pool(
        self, topic: str, spec: EngineSpec, free_gpu_bytes: Mapping[int, int]
    ) -> Iterator[Finding]:
        if spec.gpus and free_gpu_bytes:
            gpu_bytes = int(min(free_gpu_bytes.values()) * min(spec.gpus, 1))
            yield check_memory_fit(
                topic,
                spec,
                gpu_bytes,
                self.transfer_buffer_bytes(spec),
                splits_heads=self.splits_heads(spec),
            )
            checkpoint = CheckpointInfo.read(spec.model.folder())
            yield from check_precision(topic, spec, checkpoint, free_gpu_bytes.keys())
            yield from check_nvlink(topic, spec, free_gpu_bytes.keys())

    def _diagnose_import(self, module: str, suspects: str) -> Iterator[Finding]:
        """`suspects` is what to check first if the library is there but does not import."""
        assert self.dependency is not None
        title, hint = self.dependency.title, self.dependency.install_hint
        if not self.is_installed():
            yield Finding("fail", title, "it is not installed", hint)
        elif fault := import_fault(module):
            remedy = f"check {suspects}, or {hint}"
            yield Finding("fail", title, f"it does not import: {fault}", remedy)
        else:
            yield Finding("ok", title, "it imports")
