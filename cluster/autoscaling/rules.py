"""What the policy must know of a cluster, apart from its load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from cluster.autoscaling.settings import AutoscalingSettings
from router.control.demand_meter import PoolKind
from router.settings import RouterSpec, Split
from worker.engines.registry import engine_definition
from worker.server import WorkerSpec
from worker.settings import PoolRole


class PoolShape(msgspec.Struct, frozen=True):
    role: PoolRole
    max_context_tokens: int
    worker_gpus: float
    # The `model_key` of the pool's model.
    model: str = ""
    # Above 1 under attention data parallelism. `worker_gpus` is then that of a whole replica.
    workers_per_replica: int = 1


class ModelRules(msgspec.Struct, frozen=True):
    split: Split
    tpot_ms: float | None


class Rules(msgspec.Struct, frozen=True):
    pools: dict[str, PoolShape]
    split: Split = "auto"
    tpot_ms: float | None = None
    settings: AutoscalingSettings = AutoscalingSettings()
    # With several models, each one's own `split` and `tpot_ms`, by its `model_key`.
    models: dict[str, ModelRules] = {}

    @classmethod
    def of(
        cls, router: RouterSpec, pools: Sequence[WorkerSpec], settings: AutoscalingSettings
    ) -> "Rules":
        shapes = {
            spec.pool_name: PoolShape(
                spec.engine.pool.role,
                spec.engine.max_context_tokens,
                spec.engine.gpus,
                spec.model_key,
                engine_definition(spec.engine.name).workers_per_replica(spec.engine.pool),
            )
            for spec in pools
        }
        return cls(shapes, router.settings.split, router.slo.tpot_ms, settings)

    @classmethod
    def of_models(
        cls,
        models: Sequence[RouterSpec],
        pools: Sequence[WorkerSpec],
        settings: AutoscalingSettings,
    ) -> "Rules":
        rules = cls.of(models[0], pools, settings)
        own = {each.model_key: ModelRules(each.settings.split, each.slo.tpot_ms) for each in models}
        return msgspec.structs.replace(rules, models=own) if len(models) > 1 else rules

    def with_objectives(self, tpot_ms: Mapping[str, float | None]) -> "Rules":
        """With each model's TPOT objective as it is now, by its `model_key`."""
        replace = msgspec.structs.replace
        models = {
            key: replace(own, tpot_ms=tpot_ms.get(key, own.tpot_ms))
            for key, own in self.models.items()
        }
        first = next((shape.model for shape in self.pools.values()), "")
        return replace(self, tpot_ms=tpot_ms.get(first, self.tpot_ms), models=models)

    def by_model(self) -> dict[str, "Rules"]:
        """The rules of each model's own pools, since work never passes between models."""
        return {
            key: msgspec.structs.replace(
                self,
                pools={name: shape for name, shape in self.pools.items() if shape.model == key},
                models={},
                **msgspec.structs.asdict(own),
            )
            for key, own in self.models.items()
        } or {"": self}

    def notice(self, autoscaling: dict[str, Any]) -> bytes:
        """Encode these rules for the registry, with the given `autoscaling` section."""
        settings = msgspec.convert(autoscaling, AutoscalingSettings)
        return msgspec.json.encode(msgspec.structs.replace(self, settings=settings))

    def kinds(self) -> dict[str, PoolKind]:
        return {name: PoolKind(p.role, p.max_context_tokens) for name, p in self.pools.items()}


@dataclass(frozen=True)
class Size:
    """The replica counts of a pool, or of the routers."""

    min_replicas: int
    max_replicas: int
    # Running replicas plus those that are starting.
    target: int
    running: int
