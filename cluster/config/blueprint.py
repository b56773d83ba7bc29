"""Turns the configuration into what each router and worker is built from."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from cluster.config.model_files import resolve_models
from cluster.config.pool_checks import (
    check_context_limits,
    check_pool_settings,
    check_tenant_models,
)
from cluster.config.profiles import pool_profile
from cluster.config.schema import Config
from cluster.config.template_file import read_chat_template
from cluster.config.trusted_keys import read_trusted_keys
from decode.role import DecodeRole
from prefill.role import PrefillRole
from protocol.errors import SetupError
from protocol.model import ModelLimits, ModelSource
from router.settings import RouterSpec, RoutingSpec
from worker.engines.definition import EngineDefinition
from worker.engines.registry import engine_definition, resolve_engine
from worker.role import Role
from worker.server import WorkerSpec
from worker.settings import Batching, EngineSpec, PoolSettings, RoleName

ROLES: dict[RoleName, Role] = {"prefill": PrefillRole(), "decode": DecodeRole()}


@dataclass(frozen=True)
class Blueprint:
    routing: RoutingSpec
    # Only the pools that have workers, or can scale up to have some.
    pools: list[WorkerSpec]
    # Makes an error about the model of that name say where the file describes the model.
    naming: Callable[[str], AbstractContextManager[None]]

    @property
    def router(self) -> RouterSpec:
        """The first model, which is the only one of a file without `models`."""
        return self.routing.models[0]

    @property
    def sources(self) -> dict[str, ModelSource]:
        return {spec.served_name: spec.model for spec in self.routing.models}

    def by_model(self) -> dict[str, "Blueprint"]:
        return {
            spec.served_name: Blueprint(
                RoutingSpec((spec,)),
                [each for each in self.pools if each.pool_name in spec.pools],
                self.naming,
            )
            for spec in self.routing.models
        }

    def pools_by_engine(self) -> list[tuple[EngineDefinition, dict[str, EngineSpec]]]:
        """Each engine in use, with its pools by name."""
        grouped: dict[str, dict[str, EngineSpec]] = {}
        for spec in self.pools:
            grouped.setdefault(spec.engine.name, {})[spec.pool_name] = spec.engine
        return [(engine_definition(name), pools) for name, pools in grouped.items()]

    @property
    def needs_weights(self) -> bool:
        """Whether any worker will load the checkpoint's weights."""
        return any(
            spec.engine.weights == "checkpoint"
            and engine_definition(spec.engine.name).needs_weights
            for spec in self.pools
        )

    @property
    def worker_count(self) -> int:
        return sum(spec.engine.pool.min_replicas for spec in self.pools)


def draw_blueprint(config: Config, gpu_count: int) -> Blueprint:
    """Resolves every `auto` and default, for a cluster with `gpu_count` GPUs."""
    check_pool_settings(config)
    check_tenant_models(config)
    models, sources = config.by_model(), resolve_models(config)
    engines: dict[str, EngineDefinition] = {}
    for name, model in models.items():
        with config.naming(name):
            engines |= _engines(model, sources[name], gpu_count)
    gpus = _gpus_per_worker(config.deployed_pools(), engines, gpu_count)
    routers, pools = [], []
    for name, model in models.items():
        with config.naming(name):
            key = config.model_key(name)
            specs = _worker_specs(model, key, sources[name], engines, gpus)
            routers.append(_router_spec(model, specs, cache_share=1 / len(models)))
        pools += specs
    routing = RoutingSpec(tuple(routers), config.traffic, config.main_name, bool(config.models))
    return Blueprint(routing, pools, config.naming)


def _engines(config: Config, model: ModelSource, gpu_count: int) -> dict[str, EngineDefinition]:
    return {
        name: resolve_engine(
            pool.engine or config.engine, gpu_count > 0 or _wants_gpu(pool), model.folder(), pool
        )
        for name, pool in config.deployed_pools().items()
    }


def _worker_specs(
    config: Config,
    model_key: str,
    model: ModelSource,
    engines: dict[str, EngineDefinition],
    gpus: dict[str, float],
) -> list[WorkerSpec]:
    context_tokens = served_context_tokens(config, ModelLimits.read(model.folder()))
    check_context_limits(config, context_tokens)
    specs = []
    for name, pool in config.deployed_pools().items():
        definition = engines[name]
        batching, role_batching = step_limits(
            pool, partial(definition.default_batching, gpus=gpus[name])
        )
        engine = EngineSpec(
            name=definition.name,
            model=model,
            pool=pool,
            batching=batching,
            max_context_tokens=pool.max_context_tokens or context_tokens,
            block_tokens=config.block_tokens,
            dtype=config.dtype,
            quantization=config.quantization,
            weights=config.weights,
            gpus=gpus[name],
            sim=config.sim,
            profile=pool_profile(config, pool) if definition.is_simulated else None,
            role_batching=role_batching,
            trusted_keys=read_trusted_keys(config.trusted_keys),
        )
        specs.append(WorkerSpec(name, engine, config.transfer, config.telemetry, model_key))
    return specs


def _router_spec(config: Config, specs: list[WorkerSpec], cache_share: float) -> RouterSpec:
    return RouterSpec(
        model=specs[0].engine.model,
        served_name=config.main_name,
        max_context_tokens=max(spec.engine.max_context_tokens for spec in specs),
        block_tokens=config.block_tokens,
        settings=config.router,
        slo=config.slo,
        pools={spec.pool_name: spec.engine.pool.role for spec in specs},
        pool_context_tokens={spec.pool_name: spec.engine.max_context_tokens for spec in specs},
        telemetry=config.telemetry,
        api=replace(config.api, prompt_cache_mib=config.api.prompt_cache_mib * cache_share),
        tenants=tuple(config.tenants),
        chat_template=read_chat_template(config.chat_template),
        model_key=specs[0].model_key,
        adapters=tuple(sorted({name for spec in specs for name in spec.engine.pool.adapters})),
    )


def served_context_tokens(config: Config, limits: ModelLimits) -> int:
    tokens = config.max_context_tokens or limits.max_context_tokens
    if tokens is None:
        raise SetupError("the model states no context length; set max_context_tokens")
    if tokens > (limits.max_context_tokens or tokens):
        raise SetupError(f"max_context_tokens is above the model's {limits.max_context_tokens}")
    return tokens


def _wants_gpu(pool: PoolSettings) -> bool:
    return bool(pool.accelerator or pool.gpus_per_worker)


def _gpus_per_worker(
    pools: dict[str, PoolSettings], engines: dict[str, EngineDefinition], gpu_count: int
) -> dict[str, float]:
    """Where an engine can do without a GPU and its pool asks for none, each worker gets a whole
    GPU if there are enough, and otherwise an equal share of the spare ones."""
    gpus: dict[str, float] = {}
    for name, pool in pools.items():
        if pool.gpus_per_worker is not None:
            gpus[name] = pool.gpus_per_worker
        elif engines[name].gpu_use == "never":
            gpus[name] = 0
        elif engines[name].gpu_use == "required" or pool.accelerator:
            gpus[name] = pool.parallel_gpus
    undecided = [name for name in pools if name not in gpus]
    counts = {name: max(1, pool.min_replicas) for name, pool in pools.items()}
    spare_gpus = gpu_count - math.ceil(sum(gpus[name] * counts[name] for name in gpus))
    workers = sum(counts[name] for name in undecided)
    # If no GPU is spare, each asks for one and the start is refused. Falling back to the CPU
    # would be far slower, and nothing would say why.
    share = (
        math.floor(100 / math.ceil(workers / spare_gpus)) / 100 if workers and spare_gpus > 0 else 1
    )
    return gpus | dict.fromkeys(undecided, share if gpu_count else 0)


def step_limits(
    pool: PoolSettings, engine_default: Callable[[Batching], Batching] = lambda default: default
) -> tuple[Batching, dict[RoleName, Batching]]:
    """An `EngineSpec`'s `batching` and `role_batching`."""
    by_role = {
        name: pool_batching(pool, engine_default(role.batching)) for name, role in ROLES.items()
    }
    if pool.role != "auto":
        return by_role[pool.role], {}
    step_tokens = max(each.step_tokens for each in by_role.values())
    return Batching(step_tokens, max(each.max_sequences for each in by_role.values())), by_role


def pool_batching(pool: PoolSettings, default: Batching) -> Batching:
    """The pool's own limits, with defaults that leave a token per step for every sequence."""
    step_tokens = pool.step_tokens or max(default.step_tokens, pool.max_sequences or 0)
    max_sequences = pool.max_sequences or min(default.max_sequences, step_tokens)
    return Batching(step_tokens, max_sequences)
