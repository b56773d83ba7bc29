"""What the configuration file says about workers, and what an engine is built from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import msgspec

from protocol.model import ModelSource
from protocol.settings import Count, PositiveFloat, PositiveInt, Settings
from worker.engines.sim.profile import Profile
from worker.engines.sim.settings import SimSettings

RoleName = Literal["prefill", "decode"]
# auto: the scaling policy gives each worker a role, and changes it as the traffic changes.
PoolRole = Literal["prefill", "decode", "auto"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Weights = Literal["checkpoint", "random"]
KvDtype = Literal["auto", "fp8", "nvfp4"]
Quantization = Literal["auto", "fp8"]
SpeculationMethod = Literal["ngram", "eagle3", "mtp", "draft"]

# The pool keys that not every engine honours. An engine's definition lists those that it does.
_OPTIONAL_KEYS = (
    "tensor_parallel",
    "pipeline_parallel",
    "expert_parallel",
    "cuda_graphs",
    "chunked_prefill",
    "engine_dir",
    "engine_args",
    "adapters",
    "enable_lora",
    "host_kv_cache_gib",
    "gpu_memory_utilization",
)
# Engines differ in the values that they support for three more keys, so each value is an option.
ENGINE_OPTIONS = frozenset(
    {
        *_OPTIONAL_KEYS,
        "role: auto",
        *(f"kv_dtype: {dtype}" for dtype in get_args(KvDtype) if dtype != "auto"),
        *(f"speculation.method: {method}" for method in get_args(SpeculationMethod)),
    }
)


class SpeculationSettings(Settings, frozen=True):
    method: SpeculationMethod
    # How many tokens are proposed at each step.
    draft_tokens: PositiveInt = 3
    # eagle3 and draft: a hub id or a folder.
    model: str | None = None
    # ngram: the longest run of tokens that is looked up.
    ngram_tokens: PositiveInt = 3

    def __post_init__(self) -> None:
        needs_model = self.method in ("eagle3", "draft")
        if needs_model != bool(self.model):
            raise ValueError(f"{self.method} {'needs a' if needs_model else 'takes no'} `model`")


class PoolSettings(Settings, frozen=True):
    role: PoolRole
    # A name from `worker.engines.registry`, or auto. None stands for the top-level `engine`.
    engine: str | None = None
    min_replicas: Count = 1
    max_replicas: Count | None = None
    accelerator: str | None = None
    # Its workers run only on Ray nodes with these labels.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    gpus_per_worker: Annotated[float, msgspec.Meta(ge=0, le=4096)] | None = None
    max_context_tokens: PositiveInt | None = None
    kv_cache_tokens: PositiveInt | None = None
    # The fraction of its GPUs' memory, or of its share of one GPU, that a worker may fill.
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    step_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    # For the sim engine and the planner, in place of `sim.profile`.
    profile: str | None = None
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    # Spreads experts over the GPUs of `tensor_parallel`, and so takes no more of them.
    expert_parallel: PositiveInt = 1
    # auto: what the checkpoint was quantised for, else the model's dtype.
    kv_dtype: KvDtype = "auto"
    # Host memory, for each GPU, that keeps blocks evicted from it.
    host_kv_cache_gib: PositiveFloat | None = None
    # None leaves it to the engine and the role.
    cuda_graphs: bool | None = None
    chunked_prefill: bool = True
    speculation: SpeculationSettings | None = None
    # LoRA adapters: the name that clients ask for, and a hub id or a folder.
    adapters: dict[str, str] = msgspec.field(default_factory=dict)
    # Keeps room on the GPU for any adapter, so that adapters can change while workers run.
    enable_lora: bool = False
    # How many adapters are on the device at once. Others are loaded when they are asked for.
    max_loaded_adapters: PositiveInt = 8
    max_adapter_rank: PositiveInt = 64
    # A folder that trtllm-build made from the model.
    engine_dir: str | None = None
    engine_args: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if 0 < (self.gpus_per_worker or 0) < 0.001:
            raise ValueError("gpus_per_worker must be 0, or at least 0.001")
        if self.gpu_memory_utilization and self.kv_cache_tokens:
            raise ValueError(
                "gpu_memory_utilization and kv_cache_tokens both size the KV cache: set only one"
            )
        if self.tensor_parallel % self.expert_parallel:
            raise ValueError(
                f"expert_parallel ({self.expert_parallel}) must divide "
                f"tensor_parallel ({self.tensor_parallel})"
            )
        if self.parallel_gpus > 1 and 0 < (self.gpus_per_worker or 0) < self.parallel_gpus:
            raise ValueError(
                f"gpus_per_worker ({self.gpus_per_worker:g}) is less than "
                f"tensor_parallel x pipeline_parallel ({self.parallel_gpus})"
            )
        if not all((*self.adapters, *self.adapters.values())):
            raise ValueError(
                "each entry of adapters needs a name, and a Hugging Face model id or a folder"
            )

    @property
    def first_role(self) -> RoleName:
        """The role in which a worker starts. A decode worker can serve a request by itself."""
        return "decode" if self.role == "auto" else self.role

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.min_replicas

    @property
    def parallel_gpus(self) -> int:
        """How many GPUs one worker's model is spread over."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def host_kv_bytes(self) -> int:
        return int((self.host_kv_cache_gib or 0) * 2**30)

    def set_keys(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that are not at their defaults."""
        unset = PoolSettings(role=self.role)
        return [key for key in keys if getattr(self, key) != getattr(unset, key)]

    def engine_options(self) -> list[str]:
        """Those of `ENGINE_OPTIONS` that this pool uses."""
        options = self.set_keys(_OPTIONAL_KEYS)
        if self.role == "auto":
            options.append("role: auto")
        if self.kv_dtype != "auto":
            options.append(f"kv_dtype: {self.kv_dtype}")
        if self.speculation:
            options.append(f"speculation.method: {self.speculation.method}")
        return options


@dataclass(frozen=True)
class Batching:
    """The most that one engine step may hold."""

    step_tokens: int
    max_sequences: int


@dataclass(frozen=True)
class EngineSpec:
    """One pool's engine, with the file's, the pool's and the role's settings merged."""

    # A registered engine, never auto.
    name: str
    model: ModelSource
    pool: PoolSettings
    batching: Batching
    max_context_tokens: int
    block_tokens: int = 32
    dtype: Dtype = "auto"
    quantization: Quantization = "auto"
    weights: Weights = "checkpoint"
    # 0 is the CPU; a fraction is that share of one GPU's memory.
    gpus: float = 0
    sim: SimSettings = SimSettings()  # noqa: RUF009 (frozen)
    profile: Profile | None = None
    # Only for `role: auto`: the limits in each role. `batching` is large enough for both.
    role_batching: dict[RoleName, Batching] = field(default_factory=dict)
    # Public keys as PEM text. If there are any, one of them must have signed each folder.
    trusted_keys: tuple[str, ...] = ()

    @property
    def timing(self) -> Profile | SimSettings:
        """How long a simulated step takes."""
        return self.profile or self.sim
