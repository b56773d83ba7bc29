"""Splits the configuration into the part that each Serve deployment depends on.

A deployment restarts when its part changes. The settings of `cluster.config.live` are in no part. A
top-level key that is not listed here belongs to every part, so a new setting restarts too much, and
is never ignored.
"""

import hashlib
from typing import Any

import msgspec

from cluster.autoscaling.budget import worker_gpus
from cluster.config.schema import Config
from router.control.pools import ROUTERS
from worker.engines.registry import required_engine
from worker.settings import PoolSettings

BOUNDS = ("min_replicas", "max_replicas")
_LIVE = ("tenants", "slo")
_NOT_FOR_WORKERS = (
    "served_name",
    "chat_template",
    "router",
    "api",
    "autoscaling",
    "deploy",
)
_NOT_FOR_ROUTERS = (
    "engine",
    "dtype",
    "quantization",
    "weights",
    "transfer",
    "sim",
    "deploy",
    "trusted_keys",
)
# Routers learn the rest about a pool from its workers, when they connect.
_POOL_KEYS_FOR_ROUTERS = ("role", "max_context_tokens", "labels", "min_replicas")


def deployment_parts(config: Config) -> dict[str, dict[str, Any]]:
    """Each deployment's part, by the deployment's name: the routers first, and then each pool."""
    of_models, parts = {}, {}
    for model_name, model in config.by_model().items():
        api = msgspec.structs.replace(model.api, model_aliases=())
        document = _without(stated(msgspec.structs.replace(model, api=api)), _LIVE)
        pools = model.deployed_pools()
        known_to_routers = {name: _known_to_routers(model, pool) for name, pool in pools.items()}
        of_models[model_name] = _without(document, _NOT_FOR_ROUTERS) | {"pools": known_to_routers}
        for name, pool in pools.items():
            own = {name: _without(stated(pool), (*BOUNDS, "adapters"))}
            parts[name] = _without(document, _NOT_FOR_WORKERS) | {"pools": own}
    if not config.models:
        return {ROUTERS: of_models[config.main_name]} | parts
    routers = {"models": of_models, "served_name": config.main_name}
    return {ROUTERS: routers} | parts


def part_digests(config: Config) -> dict[str, str]:
    return {name: digest(part) for name, part in deployment_parts(config).items()}


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def shares_spare_gpus(config: Config, pool: PoolSettings) -> bool:
    """Whether the pool's GPU share may depend on the other pools and on the cluster's size."""
    if pool.gpus_per_worker is not None or pool.accelerator:
        return False
    return required_engine(pool.engine or config.engine, pool).gpu_use == "optional"


def stated(section: msgspec.Struct) -> dict[str, Any]:
    """The keys that differ from their defaults, as plain values."""
    document = {}
    for field in msgspec.structs.fields(section):
        value = getattr(section, field.name)
        has_factory = field.default_factory is not msgspec.NODEFAULT
        if value == (field.default_factory() if has_factory else field.default):
            continue
        if isinstance(value, msgspec.Struct):
            document[field.encode_name] = stated(value)
        else:
            # A round trip through JSON turns tuples, which YAML refuses, into lists.
            document[field.encode_name] = msgspec.json.decode(msgspec.json.encode(value))
    return document


def _known_to_routers(config: Config, pool: PoolSettings) -> dict[str, Any]:
    # Routers pass each pool's GPUs per worker on to the scaling policy.
    gpus = None if shares_spare_gpus(config, pool) else float(worker_gpus(config, pool))
    return {key: getattr(pool, key) for key in _POOL_KEYS_FOR_ROUTERS} | {"gpus_per_worker": gpus}


def _without(document: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key not in keys}
