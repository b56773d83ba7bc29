"""Turns the configuration into what each router and worker is built from."""

import math
from dataclasses import dataclass

from cluster.config.model_files import resolve_model
from cluster.config.pool_checks import check_pool_settings
from cluster.config.profiles import pool_profile
from cluster.config.schema import Config
from decode.role import DecodeRole
from prefill.role import PrefillRole
from protocol.errors import SetupError
from protocol.model import ModelLimits
from router.settings import RouterSpec
from worker.engines.registry import resolve_engine
from worker.role import Role
from worker.server import WorkerSpec
from worker.settings import Batching, EngineName, EngineSpec, PoolSettings, RoleName

ROLES: dict[RoleName, Role] = {"prefill": PrefillRole(), "decode": DecodeRole()}
# A CPU needs seconds for even this much, and nothing can join or leave a step under way.
_CPU_BATCHING = Batching(step_tokens=512, max_sequences=64)


@dataclass(frozen=True)
class Blueprint:
    router: RouterSpec
    # Only the pools that have workers, or may come to.
    pools: list[WorkerSpec]

    @property
    def worker_count(self) -> int:
        return sum(spec.engine.pool.min_replicas for spec in self.pools)


def draw_blueprint(config: Config, gpu_count: int) -> Blueprint:
    """Settles every `auto` and default, for a cluster with that many GPUs."""
    check_pool_settings(config)
    model = resolve_model(config.model, config.revision)
    context_tokens = _context_tokens(config, ModelLimits.read(model.folder()))
    pools = config.deployed_pools()
    engines = {
        name: resolve_engine(pool.engine or config.engine, gpu_count > 0 or _wants_gpu(pool))
        for name, pool in pools.items()
    }
    gpus = _gpus_per_worker(pools, engines, gpu_count)
    specs = []
    for name, pool in pools.items():
        if (pool.max_context_tokens or 0) > context_tokens:
            raise SetupError(f"pools.{name}.max_context_tokens is above {context_tokens}")
        on_cpu = engines[name] == "builtin" and not gpus[name]
        engine = EngineSpec(
            name=engines[name],
            model=model,
            pool=pool,
            batching=pool_batching(
                name, pool, _CPU_BATCHING if on_cpu else ROLES[pool.role].batching
            ),
            max_context_tokens=pool.max_context_tokens or context_tokens,
            block_tokens=config.block_tokens,
            dtype=config.dtype,
            quantization=config.quantization,
            weights=config.weights,
            gpus=gpus[name],
            sim=config.sim,
            profile=pool_profile(config, pool) if engines[name] == "sim" else None,
        )
        specs.append(WorkerSpec(name, engine, config.transfer, config.telemetry))
    router = RouterSpec(
        model=model,
        served_name=config.served_name or config.model,
        max_context_tokens=max(spec.engine.max_context_tokens for spec in specs),
        block_tokens=config.block_tokens,
        settings=config.router,
        slo=config.slo,
        pools={name: pool.role for name, pool in pools.items()},
        pool_context_tokens={spec.pool_name: spec.engine.max_context_tokens for spec in specs},
        telemetry=config.telemetry,
        api=config.api,
        tenants=tuple(config.tenants),
    )
    return Blueprint(router, specs)


def _context_tokens(config: Config, limits: ModelLimits) -> int:
    tokens = config.max_context_tokens or limits.max_context_tokens
    if tokens is None:
        raise SetupError("the model states no context length; set max_context_tokens")
    if tokens > (limits.max_context_tokens or tokens):
        raise SetupError(f"max_context_tokens is above the model's {limits.max_context_tokens}")
    return tokens


def _wants_gpu(pool: PoolSettings) -> bool:
    return bool(pool.accelerator or pool.gpus_per_worker)


def _gpus_per_worker(
    pools: dict[str, PoolSettings], engines: dict[str, EngineName], gpu_count: int
) -> dict[str, float]:
    """`builtin` pools that ask for nothing get a GPU a worker, or else equal shares of them."""
    gpus: dict[str, float] = {}
    for name, pool in pools.items():
        if pool.gpus_per_worker is not None:
            gpus[name] = pool.gpus_per_worker
        elif engines[name] == "sim":
            gpus[name] = 0
        elif engines[name] == "trtllm" or pool.accelerator:
            gpus[name] = pool.parallel_gpus
    undecided = [name for name in pools if name not in gpus]
    counts = {name: max(1, pool.min_replicas) for name, pool in pools.items()}
    spare_gpus = gpu_count - math.ceil(sum(gpus[name] * counts[name] for name in gpus))
    workers = sum(counts[name] for name in undecided)
    # With GPUs but none to spare they ask for one, and are told so: a CPU would be a silent trap.
    share = (
        math.floor(100 / math.ceil(workers / spare_gpus)) / 100 if workers and spare_gpus > 0 else 1
    )
    return gpus | dict.fromkeys(undecided, share if gpu_count else 0)


def pool_batching(name: str, pool: PoolSettings, default: Batching) -> Batching:
    step_tokens = pool.step_tokens or max(default.step_tokens, pool.max_sequences or 0)
    max_sequences = pool.max_sequences or min(default.max_sequences, step_tokens)
    if max_sequences > step_tokens:
        raise SetupError(f"pools.{name}.max_sequences is above its step_tokens; each needs a token")
    return Batching(step_tokens, max_sequences)
