"""The configuration: each package's settings, composed into one document."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec.structs import replace

from cluster.autoscaling.settings import AutoscalingSettings
from cluster.config.model_settings import (
    MERGED_SECTIONS,
    REVISION_KEYS,
    ModelSettings,
    given_keys,
    qualified_pool_name,
)
from cluster.render.settings import DeploySettings
from kvtransfer.settings import TransferSettings
from protocol.errors import SetupError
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
# Model names end up in paths of the API, metric labels and log lines.
_MODEL_NAME = re.compile(r"[!-~]{1,200}")
_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So that three shares of 0.333 are accepted.
_SHARES_TOLERANCE = 0.002


def _default_pools() -> dict[str, PoolSettings]:
    return {"prefill": PoolSettings(role="prefill"), "decode": PoolSettings(role="decode")}


class Config(Settings, frozen=True):
    model: str = _DEFAULT_MODEL
    revision: str | None = None
    served_name: str | None = None
    # Another model or folder, whose tokeniser and chat template replace the model's own.
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    # A file, or the template itself.
    chat_template: str | None = None
    # Public keys, as files or PEM text. Workers then load only folders that one of them signed.
    trusted_keys: tuple[str, ...] = ()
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
    # By the name that clients send. The keys above are each one's defaults.
    models: dict[str, ModelSettings] = msgspec.field(default_factory=dict)
    # For each name that is split between models, each model's share.
    traffic: dict[str, dict[str, float]] = msgspec.field(default_factory=dict)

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
        sections = {"router": self.router} | {f"pools.{n}": p for n, p in self.pools.items()}
        for key, section in sections.items():
            if section.max_replicas is not None and section.max_replicas < section.min_replicas:
                raise ValueError(
                    f"{key}.max_replicas is below its min_replicas; raise it or leave it out"
                )
        if self.models:
            self._check_models()
        elif not any(pool.most_replicas for pool in self.pools.values()):
            raise ValueError(
                "there is no worker: give a pool a min_replicas of 1 or more, "
                "or a max_replicas for the model to scale up to from zero"
            )
        self._check_traffic()

    @property
    def main_name(self) -> str:
        """What a file without `models` serves. With `models`, an entry of this name is the main
        model: its pools keep their own names, so its workers run on when others are added."""
        return self.served_name or self.model

    def by_model(self) -> dict[str, "Config"]:
        """For each model's name, a configuration without `models` that serves only that model.

        Its pools have the names that they have in the cluster.
        """
        if not self.models:
            return {self.main_name: self}
        return {name: self._qualified(name, self._merged(name)) for name in self.models}

    def one_model(self, name: str | None) -> "Config":
        """For a command that works on a single model. With only one, the name may be left out."""
        models = self.by_model()
        if name is None and len(models) == 1:
            return next(iter(models.values()))
        if name not in models:
            raise SetupError(f"give the name of one of the file's models: {', '.join(models)}")
        return models[name]

    def map_models(self, change: Callable[["Config"], "Config"]) -> "Config":
        """Applies `change` to each model's own configuration, and puts the results together.

        With `models`, only the keys that an entry can replace whole are kept from the result.
        """
        if not self.models:
            return change(self)
        models = {}
        for name, before in self.by_model().items():
            with self.naming(name):
                after = change(before)
            keys = {
                key
                for key in ModelSettings.__struct_fields__
                if key not in MERGED_SECTIONS and getattr(before, key) != getattr(after, key)
            }
            keys |= {REVISION_KEYS[key] for key in keys & REVISION_KEYS.keys()}
            values = {key: getattr(after, key) for key in keys}
            if "pools" in values:
                own_names = self._own_pool_names(name)
                values["pools"] = {own_names[each]: pool for each, pool in after.pools.items()}
            models[name] = replace(self.models[name], **values)
        return replace(self, models=models)

    def all_pools(self) -> dict[str, PoolSettings]:
        """Every model's pools, by their names in the cluster. With `models`, each of them states
        its engine, since the top-level one may not be its model's."""
        if not self.models:
            return self.pools
        return {
            name: replace(pool, engine=pool.engine or model.engine)
            for model in self.by_model().values()
            for name, pool in model.pools.items()
        }

    def deployed_pools(self) -> dict[str, PoolSettings]:
        """The pools that have workers, or can scale up to have some."""
        return {name: pool for name, pool in self.all_pools().items() if pool.most_replicas}

    def pool_key(self, pool_name: str) -> str:
        """Where the file describes the pool that has this name in the cluster."""
        for name, model in self.models.items():
            if own_name := self._own_pool_names(name).get(pool_name):
                return f"models.{name}.pools.{own_name}" if model.pools else f"pools.{own_name}"
        return f"pools.{pool_name}"

    def model_key(self, name: str) -> str:
        """What the model's workers announce. It is empty for the main model, as it was for the
        workers of releases that served only one."""
        return "" if name == self.main_name else name

    def request_names(self) -> set[str]:
        """Everything that a request's `model` may be."""
        return {*self.traffic, *(n for each in self.by_model().values() for n in each._names())}

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Makes an error about one of `by_model` say where the file describes that model."""
        try:
            yield
        except SetupError as error:
            if not self.models:
                raise
            message = str(error)
            for pool_name, own_name in self._own_pool_names(name).items():
                message = message.replace(f"pools.{pool_name}", f"pools.{own_name}")
            raise SetupError(f"models.{name}: {message}") from None

    def _merged(self, name: str) -> "Config":
        values: dict[str, Any] = given_keys(self.models[name])
        for key in values.keys() & MERGED_SECTIONS:
            values[key] = replace(getattr(self, key), **given_keys(values[key]))
        for key in values.keys() & REVISION_KEYS.keys():
            if values[key] != getattr(self, key):
                values.setdefault(REVISION_KEYS[key], None)
        return replace(self, **values, served_name=name, models={}, traffic={})

    def _qualified(self, name: str, merged: "Config") -> "Config":
        names = self._own_pool_names(name)
        return replace(merged, pools={each: merged.pools[own] for each, own in names.items()})

    def _own_pool_names(self, name: str) -> dict[str, str]:
        """The names that the file gives a model's pools, by their names in the cluster."""
        pools = self.models[name].pools or self.pools
        is_main = name == self.main_name
        return {own if is_main else qualified_pool_name(name, own): own for own in pools}

    def _names(self) -> list[str]:
        adapters = [name for pool in self.pools.values() for name in pool.adapters]
        return list(dict.fromkeys([self.main_name, *self.api.model_aliases, *adapters]))

    def _check_models(self) -> None:
        owners: dict[tuple[str, str], str] = {}
        for name, settings in self.models.items():
            _check_name("a model", name)
            # Otherwise the default model would quietly answer under another model's id.
            if "/" in name and settings.model is None and self.model == _DEFAULT_MODEL != name:
                raise ValueError(f"models.{name} does not say what to load; add `model: {name}`")
            try:
                model = self._qualified(name, self._merged(name))
            except ValueError as error:
                raise ValueError(f"models.{name}: {error}") from None
            names = [("name, alias or adapter", each) for each in model._names()]
            for kind, each in [*names, *(("pool", each) for each in model.pools)]:
                if (owner := owners.setdefault((kind, each), name)) != name:
                    raise ValueError(
                        f"models.{owner} and models.{name} would both have the {kind} {each!r}; "
                        "rename one, or move it from the top level to a single model"
                    )
        if self.served_name and self.served_name not in self.models | self.traffic:
            raise ValueError(
                f"served_name is {self.served_name!r}, but with `models` it must be one of their "
                f"names or a name under `traffic`: {', '.join(self.models | self.traffic)}"
            )

    def _check_traffic(self) -> None:
        for name, shares in self.traffic.items():
            _check_name("an entry of traffic", name)
            for side, share in shares.items():
                if share < 0:
                    raise ValueError(f"traffic.{name}.{side} is negative")
                if side not in self.models:
                    known = ", ".join(self.models) or "none"
                    raise ValueError(
                        f"traffic.{name} gives a share to {side!r}, which is not a name under "
                        f"`models` (those are: {known})"
                    )
            if not math.isclose(total := sum(shares.values()), 1, abs_tol=_SHARES_TOLERANCE):
                raise ValueError(
                    f"the shares of traffic.{name} add up to {total:g}, but must add up to 1, "
                    "as 0.9 and 0.1 do"
                )
            for model_name, model in self.by_model().items():
                if name != model_name and name in model._names():
                    raise ValueError(
                        f"traffic.{name} has the name of an alias or adapter of models.{model_name}"
                    )


def _check_name(what: str, name: str) -> None:
    if not _MODEL_NAME.fullmatch(name):
        raise ValueError(
            f"{what} cannot be named {name[:200]!r}: use up to 200 ASCII characters, with no spaces"
        )
