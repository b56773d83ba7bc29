"""The configuration that a smoke test runs: the user's pools, made to fit one machine."""

import hashlib

from msgspec.structs import replace

from cluster.autoscaling.settings import AutoscalingSettings
from cluster.config.model_settings import MAX_POOL_NAME_CHARS
from cluster.config.schema import Config
from cluster.render.settings import DeploySettings
from router.settings import ApiSettings, RouterSettings, SloSettings
from router.tenants.settings import TenantSettings
from worker.settings import PoolSettings

_PREFILL_SUFFIX = "-prefill"


def trial_config(model: Config, port: int, api_key: str) -> Config:
    """`model` is one of `Config.by_model`. What decides how its workers run is kept.

    The API is on loopback, takes only `api_key`, refuses nothing for the sake of an SLO, and sends
    no traces. The router does not split requests yet.
    """
    digest = hashlib.sha256(api_key.encode()).hexdigest()
    return replace(
        model,
        pools=_one_replica_each(model.deployed_pools()),
        router=RouterSettings(port=port, split="never", shutdown_timeout_s=0),
        tenants=[TenantSettings("smoke", api_key_sha256=digest, admin=True)],
        api=ApiSettings(sampling_defaults="openai"),
        slo=SloSettings(),
        autoscaling=AutoscalingSettings(),
        deploy=DeploySettings(),
        telemetry=replace(model.telemetry, otlp_endpoint=None, metrics_port=0),
    )


def _one_replica_each(pools: dict[str, PoolSettings]) -> dict[str, PoolSettings]:
    """A `role: auto` pool becomes a pool of each role, so that there is a hand-off to try."""
    trial = {}
    for name, pool in pools.items():
        one = replace(pool, min_replicas=1, max_replicas=None, labels={}, accelerator=None)
        trial[name] = replace(one, role=pool.first_role)
        if pool.role == "auto":
            stem = name[: MAX_POOL_NAME_CHARS - len(_PREFILL_SUFFIX)]
            trial.setdefault(stem + _PREFILL_SUFFIX, replace(one, role="prefill"))
    return trial
