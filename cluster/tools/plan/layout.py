"""A cluster to simulate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from cluster.config.blueprint import ROLES, step_limits
from cluster.config.pool_checks import check_batch_limits
from cluster.config.profiles import pool_profile
from cluster.config.schema import Config
from protocol.model import ModelSource
from protocol.step_costs import attention_of
from router.settings import RouterSpec
from worker.engines.paged.runner import StepWork
from worker.engines.sim.profile import Profile
from worker.engines.sim.sizes import pool_blocks
from worker.server import WorkerSpec
from worker.settings import EngineSpec, PoolRole

# Where neither the configuration nor a profile states one, the KV cache is the only limit.
_ANY_CONTEXT_TOKENS = 1 << 31


@dataclass(frozen=True)
class Layout:
    """The model's files are not needed: all that matters of it is in the profiles."""

    config: Config
    link_gb_per_s: float
    # By pool. They take the place of the profiles that the configuration names.
    estimates: Mapping[str, Profile] = field(default_factory=dict)

    def workers(self, role: PoolRole) -> int:
        return sum(pool.min_replicas for pool in self.config.pools.values() if pool.role == role)

    @property
    def is_elastic(self) -> bool:
        return any(pool.most_replicas > pool.min_replicas for pool in self.config.pools.values())

    @property
    def changes_roles(self) -> bool:
        return any(pool.role == "auto" for pool in self.config.deployed_pools().values())

    def pools(self) -> list[WorkerSpec]:
        config = self.config
        specs = []
        for name, pool in config.deployed_pools().items():
            check_batch_limits(name, pool)
            profile = self.estimates.get(name) or pool_profile(config, pool)
            default_tokens = profile.max_context_tokens if profile else _ANY_CONTEXT_TOKENS
            batching, role_batching = step_limits(pool)
            engine = EngineSpec(
                name="sim",
                model=ModelSource(config.model),
                pool=pool,
                batching=batching,
                max_context_tokens=(
                    pool.max_context_tokens or config.max_context_tokens or default_tokens
                ),
                block_tokens=config.block_tokens,
                gpus=profile.gpus_per_worker if profile else pool.parallel_gpus,
                sim=config.sim,
                profile=profile,
                role_batching=role_batching,
            )
            specs.append(WorkerSpec(name, engine, config.transfer))
        return specs

    def router(self) -> RouterSpec:
        config = self.config
        return RouterSpec(
            model=ModelSource(config.model),
            served_name=config.model,
            max_context_tokens=self.max_context_tokens(),
            block_tokens=config.block_tokens,
            settings=config.router,
            slo=config.slo,
        )

    def max_context_tokens(self) -> int:
        engines = [spec.engine for spec in self.pools()]
        return max(min(e.max_context_tokens, pool_blocks(e) * e.block_tokens) for e in engines)


class UnloadedTimes:
    """A prompt's first-token time on an idle worker of the fastest kind, with nothing cached."""

    def __init__(self, engines: list[EngineSpec]) -> None:
        self._timings = [engine.timing for engine in engines]
        self.first_token_s = lru_cache(maxsize=64)(self._first_token_s)

    def _first_token_s(self, tokens: int) -> float:
        # In the prefill role's steps, so that a layout's objectives do not depend on its pools.
        step_tokens = ROLES["prefill"].batching.step_tokens
        sizes = [(at, min(step_tokens, tokens - at)) for at in range(0, tokens, step_tokens)]
        steps = [StepWork(0, 0, size, attention_of(at, size)) for at, size in sizes]
        return min(sum(map(timing.step_s, steps)) for timing in self._timings)
