"""The kinds of worker that a model could have on given GPUs, each with an estimated profile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cluster.config.blueprint import served_context_tokens, step_limits
from cluster.config.model_files import resolve_model
from cluster.config.pool_checks import check_batch_limits
from cluster.config.schema import Config
from cluster.tools.plan.data_sheets import DataSheet
from cluster.tools.plan.estimator import WorkerEstimate
from protocol.errors import SetupError
from protocol.model import ModelLimits
from worker.engines.builtin.architecture import Architecture
from worker.engines.registry import AUTO, all_engines, engine_definition
from worker.engines.sim.profile import Profile
from worker.settings import EngineSpec, PoolSettings

# A worker's GPUs are in one host.
TENSOR_PARALLEL_DEGREES = (1, 2, 4, 8)


@dataclass(frozen=True)
class Choice:
    """A pool with its `accelerator` and `tensor_parallel` set."""

    pool: PoolSettings
    # None if such a worker cannot run.
    profile: Profile | None
    refusal: str = ""

    def __str__(self) -> str:
        return f"{self.pool.accelerator} TP{self.pool.tensor_parallel}"

    def details(self) -> dict[str, Any]:
        return {
            "role": self.pool.role,
            "gpu": self.pool.accelerator,
            "tensor_parallel": self.pool.tensor_parallel,
            "profile": msgspec.to_builtins(self.profile),
            "refusal": self.refusal or None,
        }


class WorkerChoices:
    def __init__(self, config: Config, longest_tokens: int) -> None:
        """Reads the model's config.json. `longest_tokens` is the traffic's longest context."""
        self.config = replace(config, sim=replace(config.sim, profile=None))
        self.considered: list[Choice] = []
        self._longest_tokens = longest_tokens
        self._source = resolve_model(config.model, config.revision)
        folder = self._source.folder()
        self._model = _architecture(config.model, folder)
        self._context_tokens = served_context_tokens(config, ModelLimits.read(folder))

    def on(self, pool: PoolSettings, gpu: DataSheet, degree: int) -> Choice:
        pool = replace(
            pool,
            accelerator=gpu.name,
            tensor_parallel=degree,
            expert_parallel=math.gcd(pool.expert_parallel, degree),
            gpus_per_worker=None,
            profile=None,
        )
        choice = self._estimate(pool, gpu)
        is_context_free = not (pool.max_context_tokens or self.config.max_context_tokens)
        for tokens in self._shorter_contexts() if is_context_free else ():
            if choice.profile:
                break
            choice = self._estimate(replace(pool, max_context_tokens=tokens), gpu)
        self.considered.append(choice)
        return choice

    def config_for(self, choices: Sequence[Choice]) -> Config:
        """KV moves only within one engine, so all workers get one that can span GPUs."""
        config = self.config
        if config.engine != AUTO or all(each.pool.tensor_parallel == 1 for each in choices):
            return config
        return replace(
            config, engine=self._spanning_engine([each.pool for each in choices]) or AUTO
        )

    def notes(self) -> list[str]:
        """A line for each kind of worker. Where the roles differ, it is about the last one."""
        lines = {}
        for choice in self.considered:
            if profile := choice.profile:
                verdict = f"fits, with an estimated KV cache of {profile.kv_cache_tokens:,} tokens"
                if profile.max_context_tokens < self._context_tokens:
                    verdict += f", if a context has at most {profile.max_context_tokens:,}"
            else:
                verdict = f"cannot run, because {choice.refusal}"
            lines[str(choice), bool(profile)] = f"{choice}: {verdict}"
        return list(lines.values())

    def _spanning_engine(self, pools: Sequence[PoolSettings]) -> str | None:
        """An engine that can span GPUs and has everything that the pools ask for."""
        able = (
            engine.name
            for engine in all_engines()
            if engine.spans_gpus
            and (self.config.quantization == "auto" or engine.quantizes_weights)
            and not any(engine.unsupported_options(pool) for pool in pools if not pool.engine)
        )
        return next(able, None)

    def _shorter_contexts(self) -> list[int]:
        """Round lengths between the model's context and the traffic's longest, longest first."""
        needed = math.ceil(self._longest_tokens / 1024) * 1024
        lengths = {needed, *(1 << bits for bits in range(self._context_tokens.bit_length()))}
        return sorted((n for n in lengths if needed <= n < self._context_tokens), reverse=True)

    def _estimate(self, pool: PoolSettings, gpu: DataSheet) -> Choice:
        config = self.config
        check_batch_limits(pool.role, pool)
        engine = pool.engine or config.engine
        if pool.tensor_parallel > 1 and engine != AUTO and not engine_definition(engine).spans_gpus:
            return Choice(pool, None, f"the {engine} engine uses one GPU for each worker")
        if pool.tensor_parallel > 1 and engine == AUTO and not self._spanning_engine([pool]):
            settings = ", ".join(pool.engine_options())
            return Choice(pool, None, f"no engine supports these settings together: {settings}")
        spec = EngineSpec(
            name=engine,
            model=self._source,
            pool=pool,
            batching=step_limits(pool)[0],
            max_context_tokens=pool.max_context_tokens or self._context_tokens,
            block_tokens=config.block_tokens,
            dtype=config.dtype,
            quantization=config.quantization,
            gpus=pool.tensor_parallel,
        )
        estimate = WorkerEstimate(spec, self._model, gpu)
        estimate.check_settings()
        try:
            return Choice(pool, estimate.profile(config.model))
        except SetupError as error:
            return Choice(pool, None, str(error))


def _architecture(name: str, folder: Path) -> Architecture:
    try:
        return Architecture.read(folder)
    except SetupError as error:
        raise SetupError(
            f"the step times of {name} cannot be estimated, because estimates are of the builtin "
            f"engine, and {error}. Measure them with `baton profile`, and plan with --profile"
        ) from None
