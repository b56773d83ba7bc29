"""The configuration: each package's settings, composed into one document."""

import re

import msgspec

from cluster.autoscaling.settings import AutoscalingSettings
from cluster.render.settings import DeploySettings
from kvtransfer.settings import TransferSettings
from protocol.rpc import TlsSettings
from protocol.settings import PositiveInt, Settings
from protocol.telemetry import TelemetrySettings
from router.settings import ApiSettings, RouterSettings, SloSettings
from router.tenants.settings import TenantSettings
from worker.engines.registry import engine_choices
from worker.engines.sim.settings import SimSettings
from worker.settings import Dtype, PoolSettings, Quantization, Weights

_BLOCK_TOKENS = (4, 8, 16, 32, 64, 128, 256, 512)
# Pool names end up in Serve's deployment names, in worker ids and in file names.
_POOL_NAME = re.compile(r"(?!router$)[A-Za-z0-9][A-Za-z0-9_-]{0,39}")


def _default_pools() -> dict[str, PoolSettings]:
    return {"prefill": PoolSettings(role="prefill"), "decode": PoolSettings(role="decode")}


class Config(Settings, frozen=True):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    served_name: str | None = None
    # Another model or folder, whose tokeniser and chat template replace the model's own.
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    # A file, or the template itself.
    chat_template: str | None = None
    engine: str = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization = "auto"
    weights: Weights = "checkpoint"
    max_context_tokens: PositiveInt | None = None
    block_tokens: int = 32
    slo: SloSettings = SloSettings()
    router: RouterSettings = RouterSettings()
    api: ApiSettings = ApiSettings()
    tenants: list[TenantSettings] = msgspec.field(default_factory=list)
    pools: dict[str, PoolSettings] = msgspec.field(default_factory=_default_pools)
    autoscaling: AutoscalingSettings = AutoscalingSettings()
    deploy: DeploySettings = DeploySettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    transfer: TransferSettings = TransferSettings()
    tls: TlsSettings | None = None
    sim: SimSettings = SimSettings()

    def __post_init__(self) -> None:
        if not self.model.strip():
            raise ValueError("model is empty: give a Hugging Face model ID or a folder")
        if self.tokenizer_revision and not self.tokenizer:
            raise ValueError("tokenizer_revision needs tokenizer; for the model, set revision")
        engines = {f"pools.{name}.engine": pool.engine for name, pool in self.pools.items()}
        for key, engine in ({"engine": self.engine} | engines).items():
            if engine is not None and engine not in engine_choices():
                choices = ", ".join(engine_choices())
                raise ValueError(f"{key} is {engine!r}, but must be one of: {choices}")
        if self.block_tokens not in _BLOCK_TOKENS:
            raise ValueError("block_tokens must be a power of two from 4 to 512")
        for name in self.pools:
            if not _POOL_NAME.fullmatch(name):
                raise ValueError(
                    f"a pool cannot be named {name!r}: use up to 40 letters, digits, - and _, "
                    "starting with a letter or digit; the name 'router' is reserved"
                )
        for key, section in self.scaled_sections().items():
            if section.max_replicas is not None and section.max_replicas < section.min_replicas:
                raise ValueError(
                    f"{key}.max_replicas is below its min_replicas; raise it or leave it out"
                )
        if not any(pool.min_replicas for pool in self.pools.values()):
            raise ValueError("there is no worker: give a pool a min_replicas of 1 or more")

    def deployed_pools(self) -> dict[str, PoolSettings]:
        """The pools that have workers, or can scale up to have some."""
        return {name: pool for name, pool in self.pools.items() if pool.most_replicas}

    def scaled_sections(self) -> dict[str, RouterSettings | PoolSettings]:
        """Each section that has replicas, by its path in the file."""
        return {"router": self.router} | {f"pools.{name}": p for name, p in self.pools.items()}
