"""What the rest of Baton knows about an engine before a worker runs it.

`interface.Engine` is a running engine. An `EngineDefinition` describes a kind of engine to the
configuration, the start-up checks, `baton doctor` and `baton render`, none of which knows any
engine by name. To add an engine, subclass it in the engine's folder and list it in `registry.py`.

Definitions are also loaded on machines with no GPU and no engine installed. A definition's module
must therefore import neither torch nor the engine's library: import those inside `create`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from protocol.errors import SetupError
from worker.engines.finding import Finding
from worker.engines.interface import Engine, EngineInfo
from worker.engines.text_models import check_generates_text
from worker.settings import Batching, EngineSpec, PoolSettings

if TYPE_CHECKING:
    from kvtransfer.exchange import Exchange

EngineFactory = Callable[["Exchange"], Engine]


@dataclass(frozen=True)
class Dependency:
    """A library that an engine needs, and that installing Baton does not bring."""

    # How messages name it, what pip calls it, and its top-level module.
    title: str
    distribution: str
    module: str
    install_hint: str
    # The Dockerfile of an image that has it.
    dockerfile: str = "deploy/Dockerfile"
    # What `baton doctor` adds to a version conflict while this library is installed.
    version_hint: str = ""


class EngineDefinition(ABC):
    """Only `create` must be overridden. The defaults describe an engine that loads the checkpoint,
    runs on the CPU or on one GPU, and supports none of the optional pool keys."""

    # Which of `worker.settings.ENGINE_OPTIONS` it honours. A pool that sets another is refused.
    options: ClassVar[frozenset[str]] = frozenset()
    # The default for `gpus_per_worker`. "never" takes no GPU. "optional" takes one or a share of
    # one, if there are any. "required" takes tensor_parallel x pipeline_parallel GPUs.
    gpu_use: ClassVar[Literal["never", "optional", "required"]] = "optional"
    dependency: ClassVar[Dependency | None] = None
    # Whether `engine: auto` may choose it.
    is_auto_candidate: ClassVar[bool] = False
    # Whether the checkpoint's weights are downloaded, and must fit the worker's GPUs.
    needs_weights: ClassVar[bool] = True
    # Whether it can quantise weights as it loads them, as the `quantization` key asks.
    quantizes_weights: ClassVar[bool] = False
    # Whether its steps take the time that a profile gives, with no model being run.
    is_simulated: ClassVar[bool] = False
    # Whether its library transfers KV itself, so that NIXL's Python package is not needed.
    transfers_kv_itself: ClassVar[bool] = False
    # The most host memory that it pins for each GPU if a pool sets no `host_kv_cache_gib`.
    default_host_kv_cache_gib: ClassVar[float] = 0

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def create(self, spec: EngineSpec, exchange: "Exchange") -> Engine:
        """Builds a worker's engine. Loading the model is left to `Engine.start`."""

    # Replicas with several KV caches. Override both methods or neither.

    def workers_per_replica(self, pool: PoolSettings) -> int:
        """Under attention data parallelism each rank has a KV cache and a batch of its own, and
        so is a worker of its own to the routers."""
        return 1

    def rank_factories(self, spec: EngineSpec) -> list[EngineFactory]:
        """Builds the engine of each of a replica's workers. They start one after the other."""
        return [partial(self.create, spec)]

    # Defaults and sizes.

    def default_batching(self, role_default: Batching, gpus: float) -> Batching:
        """The limits of one step, for a pool that sets no `step_tokens` or `max_sequences`."""
        return role_default

    def least_memory_bytes(self, spec: EngineSpec, available_bytes: int) -> int | None:
        """The memory that one worker needs on its device, or None if that is unknown until the
        model is loaded. Raises SetupError, with a remedy, if it exceeds `available_bytes`."""
        return None

    def kv_bytes_per_token(self, spec: EngineSpec, info: EngineInfo) -> int:
        """The size of one token's KV, summed over a worker's GPUs, for `baton profile`."""
        return info.layout.block_bytes // spec.block_tokens

    def shares_prefixes(self, spec: EngineSpec) -> bool:
        """Whether a step reads a prefix once for the streams that share it, for `baton plan`."""
        return False

    # Start-up checks. They run before any worker starts, and assume no GPU and no weights.

    def check_model(self, folder: Path) -> None:  # noqa: B027 (optional)
        """Raises SetupError if the engine cannot run the model that `folder` describes."""

    def can_run(self, folder: Path, *, on_gpu: bool) -> bool:
        """Whether `engine: auto` may choose it for the model that `folder` describes."""
        try:
            self.check_model(folder)
        except SetupError:
            return False
        return on_gpu or self.gpu_use != "required"

    def check_pool(self, spec: EngineSpec) -> None:  # noqa: B027 (optional)
        """Raises SetupError, naming the key, if the pool's settings cannot work for the model."""

    def check_gpu(self, spec: EngineSpec, compute_capability: tuple[int, int]) -> None:  # noqa: B027 (optional)
        """Raises SetupError if the pool cannot run on a GPU of this generation."""

    def pairing_fault(self, ours: EngineSpec, theirs: EngineSpec) -> str | None:
        """Why a prefill pool and a decode pool of this engine cannot exchange KV, if so."""
        return None

    # `baton doctor`.

    def diagnose_installation(self) -> Iterable[Finding]:
        """Checks the engine's libraries on this machine. It is called once."""
        return ()

    def diagnose_pool(
        self, topic: str, spec: EngineSpec, free_gpu_bytes: Mapping[int, int]
    ) -> Iterable[Finding]:
        """Checks a pool that passed `check_pool` against this machine's GPUs. `free_gpu_bytes`
        is keyed by nvidia-smi's GPU index, and is empty if there is no GPU."""
        return ()

    # The rest follows from the above, and is not meant to be overridden.

    @property
    def spans_gpus(self) -> bool:
        """Whether one worker can use several GPUs."""
        return bool(self.options & {"tensor_parallel", "pipeline_parallel"})

    def unsupported_options(self, pool: PoolSettings) -> list[str]:
        return [option for option in pool.engine_options() if option not in self.options]

    def is_installed(self) -> bool:
        return self.dependency is None or find_spec(self.dependency.module) is not None

    def check_installed(self) -> None:
        if self.dependency and not self.is_installed():
            raise SetupError(
                f"engine {self.name} needs {self.dependency.title}, which is missing: "
                f"{self.dependency.install_hint}"
            )

    def check_pools(self, pools: Mapping[str, EngineSpec]) -> None:
        """Runs the start-up checks on all of this engine's pools, which are keyed by name."""
        for name, spec in pools.items():
            check_generates_text(spec.model.folder())
            self.check_model(spec.model.folder())
            try:
                self.check_pool(spec)
            except SetupError as error:
                raise SetupError(f"pools.{name}: {error}") from None
        for (one, ours), (other, theirs) in combinations(pools.items(), 2):
            if ours.pool.role != theirs.pool.role and (fault := self.pairing_fault(ours, theirs)):
                raise SetupError(f"pools {one} and {other} cannot exchange KV: {fault}")
