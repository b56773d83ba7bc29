"""The Ray Serve application: `cluster.app:build`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve

from cluster.autoscaling.rules import Rules
from cluster.config.blueprint import Blueprint, draw_blueprint
from cluster.config.file import parse_config, read_config
from cluster.config.live import live_notices
from cluster.config.parts import part_digests
from cluster.config.preflight import check_blueprint
from cluster.config.schema import Config
from cluster.embedded.environment import WORKER_THREADS
from cluster.hardware import local_gpus, usable_cores
from cluster.ray.auto_deployment import AutoRoleDeployment
from cluster.ray.compat import check_ray
from cluster.ray.https import announce_https
from cluster.ray.registry import RayRegistry
from cluster.ray.secret import cluster_access
from cluster.ray.serve_status import current_messages
from cluster.ray.versions import deployment_version, notices_environment, version_environment
from decode.deployment import DecodeDeployment
from prefill.deployment import PrefillDeployment
from protocol.errors import SetupError
from protocol.model import read_tokenizer_digest
from protocol.rpc import Access
from router.control.client import ControlPlaneSpec
from router.control.interface import PoolTarget, Scaling
from router.control.pools import ROUTERS
from router.deployment import RouterDeployment
from worker.adapters import has_live_adapters
from worker.draining import DRAIN_TIMEOUT_S
from worker.server import WorkerSpec

_DEPLOYMENTS: dict[str, Any] = {
    "prefill": PrefillDeployment,
    "decode": DecodeDeployment,
    "auto": AutoRoleDeployment,
}
# Serve's default of 5 would queue the sixth stream. Baton does its own admission control.
_ROUTER_MAX_REQUESTS = 100_000
# Serve's default of 20 s would cut the streams of a router that is being removed.
_ROUTER_DRAIN_S = 24 * 3600
# The time that a drained worker gets to free its GPUs.
_CLOSE_S = 30
_REPLICA_ENVIRONMENT = {
    # gRPC's asyncio layer works with one event loop in a process, and Serve uses it too.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Tokenising one prompt on every core would waste a fifth of the CPU time.
    "TOKENIZERS_PARALLELISM": "false",
}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has the keys of the configuration file, or the one key `config` with a file's path."""
    check_ray()
    gpu_count = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else len(local_gpus())
    config = _config(args)
    blueprint = draw_blueprint(config, int(gpu_count))
    get_access = partial(cluster_access, config.tls)
    check_blueprint(blueprint)
    rules = Rules.of_models(blueprint.routing.models, blueprint.pools, config.autoscaling)
    environments = _environments(config, blueprint, rules)
    threads = int(
        os.environ.get(WORKER_THREADS) or max(1, usable_cores() // max(1, blueprint.worker_count))
    )
    pools = [
        _pool(spec, environments[spec.pool_name], get_access, threads) for spec in blueprint.pools
    ]
    router: Any = RouterDeployment
    actor_options = {"num_cpus": 0, "runtime_env": {"env_vars": environments[ROUTERS]}}
    if config.router.labels:
        actor_options["label_selector"] = config.router.labels
    application: serve.Application = router.options(
        name=ROUTERS,
        autoscaling_config=_fixed_size(config.router.min_replicas),
        max_ongoing_requests=_ROUTER_MAX_REQUESTS,
        graceful_shutdown_timeout_s=_ROUTER_DRAIN_S,
        logging_config={"enable_access_log": False},
        ray_actor_options=actor_options,
    ).bind(
        blueprint.routing,
        get_access,
        RayRegistry,
        current_messages,
        announce_https,
        _control_spec(config, blueprint, rules),
        pools,
    )
    return application


def _config(args: dict[str, Any]) -> Config:
    if "config" not in args:
        return parse_config(args)
    if len(args) > 1:
        raise SetupError("args must have either config=FILE or the configuration's keys, not both")
    return read_config(Path(args["config"]))


def _environments(config: Config, blueprint: Blueprint, rules: Rules) -> dict[str, dict[str, str]]:
    """Each deployment's environment variables, which include the deployment's version."""
    # A branch on the hub or a local folder can change while the configuration stays the same, and
    # routers that restarted alone with another tokeniser could use none of the workers.
    resolved: dict[str, object] = {}
    for_routers = {}
    for name, each in blueprint.by_model().items():
        model = each.router.model, read_tokenizer_digest(each.router.model)
        shapes = {spec.pool_name: rules.pools[spec.pool_name] for spec in each.pools}
        for_routers[name] = model, shapes, each.router.chat_template
        for spec in each.pools:
            fixed_adapters = None if has_live_adapters(spec.engine) else spec.engine.pool.adapters
            shape = shapes[spec.pool_name]
            resolved[spec.pool_name] = model, spec.engine.name, shape, fixed_adapters
    resolved[ROUTERS] = for_routers
    digests = part_digests(config)
    versions = {name: deployment_version(digests[name], resolved[name]) for name in digests}
    environments = {n: _REPLICA_ENVIRONMENT | version_environment(v) for n, v in versions.items()}
    live_pools = [spec.pool_name for spec in blueprint.pools if has_live_adapters(spec.engine)]
    notices = live_notices(config, {name: versions[name] for name in live_pools})
    environments[ROUTERS] |= notices_environment(notices, versions)
    return environments


def _control_spec(config: Config, blueprint: Blueprint, rules: Rules) -> ControlPlaneSpec:
    sizes = {name: pool.min_replicas for name, pool in config.deployed_pools().items()}
    sizes[ROUTERS] = config.router.min_replicas
    targets = {
        name: PoolTarget(n, n, n, "no scaling policy is running") for name, n in sizes.items()
    }
    labels = {spec.pool_name: spec.engine.pool.labels for spec in blueprint.pools}
    labels[ROUTERS] = config.router.labels
    return ControlPlaneSpec(rules.kinds(), Scaling(targets), rules.notice, labels)


def _fixed_size(replicas: int) -> dict[str, int]:
    """The size unless the Serve config overrides it. `num_replicas` would not allow zero."""
    return {"min_replicas": replicas, "max_replicas": max(1, replicas)}


def _pool(
    spec: WorkerSpec,
    environment: dict[str, str],
    get_access: Callable[[], Access],
    cpu_threads: int,
) -> Any:
    pool = spec.engine.pool
    actor_options = {
        "num_cpus": 0,
        "num_gpus": spec.engine.gpus,
        "runtime_env": {"env_vars": environment},
    }
    if pool.accelerator:
        actor_options["accelerator_type"] = pool.accelerator
    if pool.labels:
        actor_options["label_selector"] = pool.labels
    return (
        _DEPLOYMENTS[pool.role]
        .options(
            name=spec.pool_name,
            autoscaling_config=_fixed_size(pool.min_replicas),
            graceful_shutdown_timeout_s=DRAIN_TIMEOUT_S + _CLOSE_S,
            logging_config={"enable_access_log": False},
            ray_actor_options=actor_options,
        )
        .bind(spec, get_access, RayRegistry, cpu_threads)
    )
