"""Gives each pool a group of nodes of its own, and counts the nodes that it may need."""

import math
import re
from dataclasses import dataclass

from msgspec.structs import replace

from cluster.autoscaling.budget import worker_gpus
from cluster.config import Config
from cluster.pool_checks import check_pool_settings
from cluster.render.settings import NodeSettings
from protocol.errors import SetupError
from worker.settings import PoolSettings

POOL_LABEL = "baton/pool"
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?")
_LABEL_KEY = re.compile(rf"([a-z0-9.-]+/)?{_LABEL_VALUE.pattern}")
_ACCELERATOR = re.compile(r"[\w.-]+")
# KubeRay's name for the head's group.
_RESERVED = "headgroup"


@dataclass(frozen=True)
class NodeGroup:
    pool_name: str
    pool: PoolSettings
    node: NodeSettings

    @property
    def name(self) -> str:
        return self.pool.labels[POOL_LABEL]

    @property
    def worker_gpus(self) -> float:
        return self.pool.gpus_per_worker or 0

    def resources(self, gpus: int) -> dict[str, int]:
        """What Ray's autoscaler must know of a node before it has seen one."""
        accelerator = self.pool.accelerator
        return ({"GPU": gpus} if gpus else {}) | (
            {f"accelerator_type:{accelerator}": 1} if accelerator else {}
        )

    def nodes_for(self, workers: int, gpus: int, kind: str) -> int:
        """How many nodes with that many GPUs it takes. `kind` names them in an error."""
        share = self.worker_gpus
        if not share:
            # Such workers ask Ray for nothing, so a second node would never be called for.
            return min(1, workers)
        on_each = gpus * math.floor(1 / share + 1e-9) if share < 1 else gpus // math.ceil(share)
        if not on_each:
            raise SetupError(
                f"pools.{self.pool_name}: a worker needs {share:g} GPU(s) on one node, "
                f"and {kind} has {gpus}"
            )
        return math.ceil(workers / on_each)

    def node_bounds(self, gpus: int, kind: str) -> tuple[int, int]:
        fewest = self.nodes_for(self.pool.min_replicas, gpus, kind)
        most = self.nodes_for(self.pool.most_replicas, gpus, kind)
        if self.node.max_nodes is None:
            # The spare is called for only by a new revision's worker, which starts beside the old.
            return fewest, most + bool(self.worker_gpus)
        if self.node.max_nodes < most:
            raise SetupError(
                f"pools.{self.pool_name} may have {self.pool.most_replicas} workers, which take "
                f"{most} nodes, and deploy.pools.{self.pool_name}.max_nodes is "
                f"{self.node.max_nodes}"
            )
        return fewest, self.node.max_nodes


def pin_pools(config: Config) -> Config:
    """Ties each pool to its group. Its GPUs are settled too: the head, which has none, cannot."""
    check_pool_settings(config)
    for name in config.deploy.pools:
        if name not in config.pools:
            known = ", ".join(config.pools)
            raise SetupError(f"deploy.pools.{name} is not one of the pools: {known}")
    pools: dict[str, PoolSettings] = {}
    taken = {_RESERVED: "the head"}
    for name, pool in config.deployed_pools().items():
        # Valid as a label's value, a GCP node type and a KubeRay group.
        group = name.lower().replace("_", "-").rstrip("-")
        if group in taken:
            raise SetupError(f"rename pools.{name}: its nodes would be named as {taken[group]}'s")
        taken[group] = f"pools.{name}"
        _check_selectors(name, pool)
        pools[name] = replace(
            pool,
            gpus_per_worker=_worker_gpus(config, name, pool),
            labels=pool.labels | {POOL_LABEL: group},
        )
    return replace(config, pools=pools)


def keep_routers_off_pools(pinned: Config) -> Config:
    """There one would keep an idle GPU node from being given up, or be lost with a spot node."""
    groups = ",".join(group.name for group in node_groups(pinned))
    labels = pinned.router.labels or {POOL_LABEL: f"!in({groups})"}
    return replace(pinned, router=replace(pinned.router, labels=labels))


def node_groups(pinned: Config) -> list[NodeGroup]:
    return [
        NodeGroup(name, pool, pinned.deploy.pools.get(name, NodeSettings()))
        for name, pool in pinned.pools.items()
    ]


def _worker_gpus(config: Config, name: str, pool: PoolSettings) -> float:
    """On nodes that are said to have none, a pool that can do without takes none."""
    has_none = config.deploy.pools.get(name, NodeSettings()).gpus == 0
    needs_some = (pool.engine or config.engine) == "trtllm" or pool.trtllm_only_keys()
    if needs_some and pool.gpus_per_worker == 0:
        raise SetupError(f"pools.{name}: engine trtllm needs a GPU, and gpus_per_worker is 0")
    if has_none and not (needs_some or pool.accelerator or pool.gpus_per_worker):
        return 0
    return worker_gpus(config, pool)


def _check_selectors(name: str, pool: PoolSettings) -> None:
    """The pool's nodes are given what it selects, so that must be something a node can have."""
    if pool.accelerator and not _ACCELERATOR.fullmatch(pool.accelerator):
        raise SetupError(f"pools.{name}.accelerator takes a name such as H100")
    for key, value in pool.labels.items():
        if not (_LABEL_KEY.fullmatch(key) and _LABEL_VALUE.fullmatch(value)):
            raise SetupError(f"pools.{name}.labels: no node can be labelled {key}={value}")
