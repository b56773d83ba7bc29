"""The `router`, `api` and `slo` sections of the configuration, and what a router is built from."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from protocol.errors import SetupError
from protocol.model import ModelSource
from protocol.settings import PositiveFloat, PositiveInt, Settings
from protocol.telemetry import TelemetrySettings
from router.tenants.settings import TenantSettings
from router.text.dialects import THOUGHT_FORMAT_NAMES, TOOL_FORMAT_NAMES
from router.text.replies.response_template import ResponseTemplate

Policy = Literal["kv", "round_robin", "least_loaded"]
Split = Literal["auto", "always", "never"]
# A scheme, a host and perhaps a port. Browser extensions and desktop apps have their own schemes.
_ORIGIN = re.compile(r"(?i)\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?/?")


class HttpsSettings(Settings, frozen=True):
    """PEM files, at the same paths on every node."""

    # The certificate, followed by any intermediate certificates.
    cert_file: str
    key_file: str

    def with_absolute_paths(self) -> "HttpsSettings":
        files = (self.cert_file, self.key_file)
        return HttpsSettings(*(str(Path(name).expanduser().absolute()) for name in files))

    def check(self) -> None:
        """Raises SetupError unless the files hold a certificate and its unencrypted key."""
        files = self.with_absolute_paths()
        for key in ("cert_file", "key_file"):
            try:
                Path(name := getattr(files, key)).open("rb").close()
            except OSError as error:
                cause = f"cannot read router.https.{key} {name}: {error.strerror}"
                raise SetupError(cause) from None
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(files.cert_file, files.key_file, password="")
        except OSError as error:
            raise SetupError(
                "router.https.cert_file and key_file must hold a PEM certificate and its private "
                f"key, with no passphrase: {error}"
            ) from None


class RouterSettings(Settings, frozen=True):
    min_replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    host: Annotated[str, msgspec.Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 8000
    # With a certificate, the API's port takes HTTPS and no plain HTTP.
    https: HttpsSettings | None = None
    # The port of Triton's gRPC API, on the same host. None: there is no gRPC API.
    grpc_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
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
    # How long a request waits for a model that has scaled to zero to start a worker.
    wake_timeout_s: PositiveFloat = 300
    # How long open requests may go on after `baton serve` is told to stop. Kubernetes waits 30 s.
    shutdown_timeout_s: Annotated[float, msgspec.Meta(ge=0, le=24 * 3600)] = 25

    def __post_init__(self) -> None:
        if self.grpc_port == self.port:
            raise ValueError(f"grpc_port must differ from port, but both are {self.port}")

    @property
    def public_ports(self) -> list[int]:
        """The ports that clients connect to."""
        return [self.port] if self.grpc_port is None else [self.port, self.grpc_port]


class ApiSettings(Settings, frozen=True):
    # Other names that clients use for the model, such as Triton's `ensemble`.
    model_aliases: tuple[str, ...] = ()
    tool_format: str = "auto"
    reasoning: str = "auto"
    # Describes replies that no format reads, as transformers does.
    response_template: dict[str, Any] | None = None
    # For what a request leaves out: the model's generation_config.json, or OpenAI's defaults.
    sampling_defaults: Literal["model", "openai"] = "model"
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
    # The web pages that may call the API from a browser. "*" stands for every origin.
    cors_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    f"cors_origins has {origin!r}, which is not an origin: give a scheme, a host "
                    'and any port, as in http://localhost:3000, or "*" alone for every origin'
                )
        for key, names in (
            ("tool_format", ("auto", *TOOL_FORMAT_NAMES)),
            ("reasoning", ("auto", "none", *THOUGHT_FORMAT_NAMES)),
        ):
            if (name := getattr(self, key)) not in names:
                raise ValueError(f"{key} is {name!r}, and must be one of {', '.join(names)}")
        if self.response_template is not None:
            ResponseTemplate(self.response_template)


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
    """One model, and the router's settings as they apply to it."""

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
    # The source of a template to use in place of the model's own.
    chat_template: str | None = None
    # What the model's workers announce: its name under `models`, or empty for the main model.
    model_key: str = ""
    # The configured adapters' names. While the model has workers, they say which adapters exist.
    adapters: tuple[str, ...] = ()


@dataclass(frozen=True)
class RoutingSpec:
    """What a router is built from."""

    models: tuple[RouterSpec, ...]
    # For each name that is split between models, each model's share.
    traffic: dict[str, dict[str, float]] = field(default_factory=dict)
    # If this name is served, it answers the requests that name no model.
    default_name: str = ""
    # Whether the file has `models`. If so, metrics have a `model` label.
    lists_models: bool = False

    @property
    def shared(self) -> RouterSpec:
        """Read from this the settings that no model can override, such as the tenants."""
        return self.models[0]

    @property
    def usual_name(self) -> str:
        """The name to give where there is room for only one."""
        names = [*(each.served_name for each in self.models), *self.traffic]
        return self.default_name if self.default_name in names else names[0]
