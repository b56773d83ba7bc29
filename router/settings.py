"""The `router`, `api` and `slo` sections of the configuration, and what a router is built from."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec

from protocol.model import ModelSource
from protocol.settings import PositiveFloat, PositiveInt, Settings
from protocol.telemetry import TelemetrySettings
from router.tenants.settings import TenantSettings
from router.text.dialects import ReasoningName, ToolFormatName

Policy = Literal["kv", "round_robin", "least_loaded"]
Split = Literal["auto", "always", "never"]


class RouterSettings(Settings, frozen=True):
    min_replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    host: Annotated[str, msgspec.Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 8000
    # How long a connection may be idle between requests. Serve takes it only when it starts.
    keep_alive_timeout_s: Annotated[int, msgspec.Meta(ge=1, le=24 * 3600)] = 50
    # Routers run only on Ray nodes that this label selector matches.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    policy: Policy = "kv"
    split: Split = "auto"
    # A request that would wait longer is refused. None: 1,000 steps, and at least 10 s.
    max_wait_s: PositiveFloat | None = None
    # How long a broken stream waits for a worker that can carry it on.
    resume_wait_s: PositiveFloat = 120
    # How long open requests may go on after `baton serve` is told to stop. Kubernetes waits 30 s.
    shutdown_timeout_s: Annotated[float, msgspec.Meta(ge=0, le=24 * 3600)] = 25


class ApiSettings(Settings, frozen=True):
    # Other names that clients use for the model, such as Triton's `ensemble`.
    model_aliases: tuple[str, ...] = ()
    tool_format: ToolFormatName = "auto"
    reasoning: ReasoningName = "auto"
    # How long a client may take to send its body, or leave a reply unread.
    client_timeout_s: PositiveFloat = 60
    # How far a stream may run ahead of its client, once the sockets between them are full.
    max_unread_tokens: PositiveInt = 65536
    # For the tokens of prompts' beginnings, on each router. Tenants get equal shares.
    prompt_cache_mib: Annotated[float, msgspec.Meta(ge=0, le=1 << 20)] = 128
    # For the prompts, grammars and other options of the requests under way, on each router.
    request_memory_mib: Annotated[float, msgspec.Meta(ge=1, le=1 << 20)] = 512
    access_log: bool = False
    metrics_need_admin: bool = False


class SloSettings(Settings, frozen=True):
    ttft_ms: PositiveFloat | None = None
    # Lets a long prompt take this many times what it would on an idle worker, if that is more.
    ttft_slowdown: Annotated[float, msgspec.Meta(ge=1)] | None = None
    tpot_ms: PositiveFloat | None = None

    def first_token_s(self, unloaded_s: float) -> float | None:
        return max((self.ttft_ms or 0) / 1e3, (self.ttft_slowdown or 0) * unloaded_s) or None

    def due_in_s(self, own_s: float) -> float:
        """The deadline by which workers order prompts. There is one even with no objective."""
        return max((self.ttft_ms or 500) / 1e3, (self.ttft_slowdown or 5) * own_s)


@dataclass(frozen=True)
class RouterSpec:
    model: ModelSource
    served_name: str
    # The longest that any pool is configured for.
    max_context_tokens: int
    block_tokens: int
    settings: RouterSettings
    slo: SloSettings = field(default_factory=SloSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    tenants: tuple[TenantSettings, ...] = ()
    telemetry: TelemetrySettings = field(default_factory=TelemetrySettings)
    # Each pool's role, by its name.
    pools: dict[str, str] = field(default_factory=dict)
    # The context that each pool is configured for, by its name.
    pool_context_tokens: dict[str, int] = field(default_factory=dict)
