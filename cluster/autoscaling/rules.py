"""What the policy must know of a cluster, apart from its load."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from cluster.autoscaling.settings import AutoscalingSettings
from router.control.demand_meter import PoolKind
from router.settings import RouterSpec, Split
from worker.server import WorkerSpec
from worker.settings import RoleName


class PoolShape(msgspec.Struct, frozen=True):
    role: RoleName
    max_context_tokens: int
    worker_gpus: float


class Rules(msgspec.Struct, frozen=True):
    pools: dict[str, PoolShape]
    split: Split = "auto"
    tpot_ms: float | None = None
    settings: AutoscalingSettings = AutoscalingSettings()

    @classmethod
    def of(
        cls, router: RouterSpec, pools: Sequence[WorkerSpec], settings: AutoscalingSettings
    ) -> "Rules":
        shapes = {
            spec.pool_name: PoolShape(
                spec.engine.pool.role, spec.engine.max_context_tokens, spec.engine.gpus
            )
            for spec in pools
        }
        return cls(shapes, router.settings.split, router.slo.tpot_ms, settings)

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
