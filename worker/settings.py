"""What the configuration file says about workers, and what an engine is built from."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from protocol.model import ModelSource
from protocol.settings import Count, PositiveInt, Settings
from worker.engines.sim.settings import SimSettings

EngineName = Literal["auto", "trtllm", "builtin", "sim"]
RoleName = Literal["prefill", "decode"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Weights = Literal["checkpoint", "random"]


class PoolSettings(Settings, frozen=True):
    role: RoleName
    engine: EngineName | None = None
    min_replicas: Count = 1
    max_replicas: Count | None = None
    accelerator: str | None = None
    gpus_per_worker: Annotated[float, msgspec.Meta(ge=0)] | None = None
    max_context_tokens: PositiveInt | None = None
    kv_cache_tokens: PositiveInt | None = None
    step_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    engine_args: dict[str, Any] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class Batching:
    """The most that one engine step may hold."""

    step_tokens: int
    max_sequences: int


@dataclass(frozen=True)
class EngineSpec:
    """One pool's engine, with the file's, the pool's and the role's settings merged."""

    name: EngineName
    model: ModelSource
    pool: PoolSettings
    batching: Batching
    max_context_tokens: int
    block_tokens: int = 32
    dtype: Dtype = "auto"
    weights: Weights = "checkpoint"
    # 0 is the CPU; a fraction is that share of one GPU's memory.
    gpus: float = 0
    sim: SimSettings = SimSettings()  # noqa: RUF009 (frozen)
