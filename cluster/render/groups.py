"""Gives each pool a group of nodes, and counts the nodes that the group may need."""

import math
import re
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from cluster.autoscaling.budget import worker_gpus
from cluster.config.pool_checks import check_pool_settings
from cluster.config.schema import Config
from cluster.render.packing import nodes_to_hold
from cluster.render.settings import NodeSettings
from protocol.errors import SetupError
from worker.engines.registry import required_engine
from worker.settings import PoolSettings

POOL_LABEL = "baton/pool"
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?")
_LABEL_KEY = re.compile(rf"([a-z0-9.-]+/)?{_LABEL_VALUE.pattern}")
_ACCELERATOR = re.compile(r"[\w.-]+")
# KubeRay's name for the head's group.
_RESERVED = "headgroup"


@dataclass(frozen=True)
class NodeGroup:
    # The pool whose entry in `deploy.pools` describes the nodes.
    pool_name: str
    node: NodeSettings
    # That pool, and those that share its nodes.
    pools: dict[str, PoolSettings]

    @property
    def pool(self) -> PoolSettings:
        return self.pools[self.pool_name]

    @property
    def name(self) -> str:
        return self.pool.labels[POOL_LABEL]

    @property
    def least_gpus(self) -> int:
        """What a node needs to hold one worker of each pool."""
        return math.ceil(round(sum(pool.gpus_per_worker or 0 for pool in self.pools.values()), 6))

    def resources(self, gpus: int) -> dict[str, int]:
        """What Ray's autoscaler must know of a node before it has seen one."""
        accelerator = self.pool.accelerator
        return ({"GPU": gpus} if gpus else {}) | (
            {f"accelerator_type:{accelerator}": 1} if accelerator else {}
        )

    def nodes_at_most_replicas(self, gpus: int, kind: str) -> int:
        """How many nodes with that many GPUs it takes. `kind` names them in an error."""
        return self._nodes_for(
            {n: pool.most_replicas for n, pool in self.pools.items()}, gpus, kind
        )

    def node_bounds(self, gpus: int, kind: str) -> tuple[int, int]:
        fewest = self._nodes_for(
            {n: pool.min_replicas for n, pool in self.pools.items()}, gpus, kind
        )
        most = self.nodes_at_most_replicas(gpus, kind)
        if self.node.max_nodes is None:
            # One spare node, for a rolling upgrade: the new worker starts before the old one stops.
            return fewest, most + bool(self.least_gpus)
        if self.node.max_nodes < most:
            raise SetupError(
                f"{self.describe_most_workers()}, which take {most} nodes, and "
                f"deploy.pools.{self.pool_name}.max_nodes is {self.node.max_nodes}"
            )
        return fewest, self.node.max_nodes

    def describe_most_workers(self) -> str:
        names = " and ".join(f"pools.{name}" for name in self.pools)
        return f"{names} may scale to {sum(p.most_replicas for p in self.pools.values())} workers"

    def _nodes_for(self, workers: dict[str, int], gpus: int, kind: str) -> int:
        shares = {name: pool.gpus_per_worker or 0 for name, pool in self.pools.items()}
        for name, share in shares.items():
            if share > gpus:
                raise SetupError(
                    f"pools.{name}: a worker needs {share:g} GPU(s) on one node, "
                    f"and {kind} has {gpus}"
                )
        nodes = nodes_to_hold([(shares[name], count) for name, count in workers.items()], gpus)
        # Workers with no GPU ask Ray for nothing, so a second node would never be called for.
        return max(nodes, min(1, sum(workers.values())))


def pin_pools(config: Config) -> Config:
    """Tie each pool to its node group, and fix its GPUs per worker.

    The head has no GPU, so it cannot work that number out later.
    """
    check_pool_settings(config)
    for name in config.deploy.pools:
        if name not in config.all_pools():
            known = ", ".join(config.all_pools())
            raise SetupError(f"deploy.pools.{name} is not one of the pools: {known}")
    pinned: dict[str, dict[str, Any]] = {}
    taken = {_RESERVED: "the head"}
    for name, pool in config.deployed_pools().items():
        owner = _node_owner(config, name)
        # Valid as a label's value, a GCP node type and a KubeRay group.
        group = owner.lower().replace("_", "-").rstrip("-")
        if taken.setdefault(group, f"pools.{owner}") != f"pools.{owner}":
            raise SetupError(
                f"rename pools.{owner}: its node group would have the same name as that of "
                f"{taken[group]}"
            )
        _check_selectors(name, pool)
        node = config.deploy.pools.get(owner, NodeSettings())
        pinned[name] = {
            "gpus_per_worker": _worker_gpus(config, name, pool, node),
            "labels": pool.labels | {POOL_LABEL: group},
        }

    def pin_model(model: Config) -> Config:
        pools = model.deployed_pools().items()
        return replace(model, pools={name: replace(pool, **pinned[name]) for name, pool in pools})

    return config.map_models(pin_model)


def keep_routers_off_pools(pinned: Config) -> Config:
    """A router on a pool's node would keep an idle GPU node alive, or be lost with a spot node."""
    groups = ",".join(group.name for group in node_groups(pinned))
    labels = pinned.router.labels or {POOL_LABEL: f"!in({groups})"}
    return replace(pinned, router=replace(pinned.router, labels=labels))


def node_groups(pinned: Config) -> list[NodeGroup]:
    pools = pinned.all_pools()
    owners = {name: _node_owner(pinned, name) for name in pools}
    return [
        NodeGroup(
            owner,
            pinned.deploy.pools.get(owner, NodeSettings()),
            {name: pool for name, pool in pools.items() if owners[name] == owner},
        )
        for owner in dict.fromkeys(owners.values())
    ]


def _node_owner(config: Config, name: str) -> str:
    """The pool on whose nodes this pool's workers run, which is usually the pool itself."""
    owner = config.deploy.pools.get(name, NodeSettings()).share_nodes_with
    if owner is None:
        return name
    key, pools = f"deploy.pools.{name}.share_nodes_with", config.deployed_pools()
    if owner not in pools:
        raise SetupError(f"{key} is {owner!r}, which is not one of the pools that have workers")
    if config.deploy.pools.get(owner, NodeSettings()).share_nodes_with:
        raise SetupError(f"{key} must name a pool that has nodes of its own, and {owner} has none")
    pool, host = pools[name], pools[owner]
    if (
        pool.accelerator not in (None, host.accelerator)
        or pool.labels.items() - host.labels.items()
    ):
        raise SetupError(
            f"pools.{name} runs on the nodes of pools.{owner}, so pools.{owner} must have the "
            f"accelerator and the labels that pools.{name} asks for"
        )
    return owner


def _worker_gpus(config: Config, name: str, pool: PoolSettings, node: NodeSettings) -> float:
    """The GPUs per worker: 0 if the nodes have `gpus: 0` and the pool can run on CPUs."""
    has_none = node.gpus == 0
    engine = required_engine(pool.engine or config.engine, pool)
    needs_some = engine.gpu_use == "required"
    if needs_some and pool.gpus_per_worker == 0:
        raise SetupError(
            f"pools.{name}: engine {engine.name} needs a GPU, and gpus_per_worker is 0"
        )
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
