"""The declarative Serve config of a cluster. Making it needs no GPU, no Ray and no model files.

The application's `args` hold the configuration. When they change, Serve builds the application
again and restarts the deployments whose part has changed (see `cluster.ray.versions`). Replica
bounds and the `autoscaling` section go into the deployment overrides, which restart nothing.
"""

from typing import Any

import msgspec

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config.parts import BOUNDS, stated
from cluster.config.pool_checks import check_pool_settings, check_tenant_models
from cluster.config.schema import Config
from router.control.pools import ROUTERS
from router.settings import RouterSettings
from worker.settings import PoolSettings

APP_NAME = "baton"
_SURGE_PERCENT = 25


def serve_config(config: Config, *, host: str) -> dict[str, Any]:
    """`host` is where Serve listens. Raises SetupError for pools that could run nowhere."""
    check_pool_settings(config)
    check_tenant_models(config)
    check_gpu_budget(config)
    pools = [_deployment(name, pool) for name, pool in config.deployed_pools().items()]
    # Routers pass these on to the scaling policy. As the policy's own arguments, a change to them
    # would make Serve build the application again.
    settings = {"user_config": msgspec.to_builtins(config.autoscaling)}
    routers = _deployment(ROUTERS, config.router) | settings
    application = {
        "name": APP_NAME,
        "route_prefix": "/",
        "import_path": "cluster.app:build",
        "args": _arguments(config),
        "deployments": [routers, *pools],
        "autoscaling_policy": {
            "policy_function": "cluster.autoscaling.serve_policy:ServePolicy",
            "policy_kwargs": {"telemetry": stated(config.telemetry)},
        },
    }
    return {
        "http_options": {
            "host": host,
            "port": config.router.port,
            "keep_alive_timeout_s": config.router.keep_alive_timeout_s,
        },
        "applications": [application],
    }


def _deployment(name: str, section: RouterSettings | PoolSettings) -> dict[str, Any]:
    # A worker that is to be replaced stops first only if another can serve meanwhile. Otherwise
    # its successor starts first, and waits for a GPU if there is none to spare.
    stops_first = name != ROUTERS and section.min_replicas > 1
    return {
        "name": name,
        # Even a deployment of fixed size has this, or the scaling policy would not see it.
        "autoscaling_config": {
            "min_replicas": section.min_replicas,
            "max_replicas": section.max_replicas or section.min_replicas,
            # Serve would add its own delays to the policy's.
            "upscale_delay_s": 0,
            "downscale_delay_s": 0,
        },
        "max_surge_percent": 0 if stops_first else _SURGE_PERCENT,
    }


def _arguments(config: Config) -> dict[str, Any]:
    document = stated(config) | {"pools": _unsized(config.pools)}
    if config.models:
        document["models"] = {
            name: stated(model) | {"pools": _unsized(model.pools or config.pools)}
            for name, model in config.models.items()
        }
        del document["pools"]
    for key in BOUNDS:
        document.get("router", {}).pop(key, None)
    for key in ("autoscaling", "deploy"):
        document.pop(key, None)
    return {key: value for key, value in document.items() if value != {}}


def _unsized(pools: dict[str, PoolSettings]) -> dict[str, Any]:
    return {
        name: {key: value for key, value in stated(pool).items() if key not in BOUNDS}
        for name, pool in pools.items()
        if pool.most_replicas
    }
