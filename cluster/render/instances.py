"""The clouds' GPU instance types, and which of them suits a pool."""

from dataclasses import dataclass

from cluster.render.groups import NodeGroup
from cluster.render.settings import NodeSettings
from protocol.errors import SetupError


@dataclass(frozen=True)
class Instance:
    name: str
    gpus: int = 0
    cpus: int = 1
    # As Ray names it, with the memory where that differs among cards of one name.
    accelerator: str | None = None

    def has(self, accelerator: str) -> bool:
        return (self.accelerator or "").split("-")[0] == accelerator or (
            self.accelerator == accelerator
        )


def _family(accelerator: str, *sizes: tuple[str, int, int]) -> list[Instance]:
    return [Instance(name, gpus, cpus, accelerator) for name, gpus, cpus in sizes]


_INSTANCES = {
    "aws": [
        *_family("L4", ("g6.2xlarge", 1, 8), ("g6.12xlarge", 4, 48), ("g6.48xlarge", 8, 192)),
        *_family("A10G", ("g5.2xlarge", 1, 8), ("g5.12xlarge", 4, 48), ("g5.48xlarge", 8, 192)),
        *_family("L40S", ("g6e.2xlarge", 1, 8), ("g6e.12xlarge", 4, 48), ("g6e.48xlarge", 8, 192)),
        *_family("A100-80G", ("p4de.24xlarge", 8, 96)),
        *_family("A100-40G", ("p4d.24xlarge", 8, 96)),
        *_family("H100", ("p5.4xlarge", 1, 16), ("p5.48xlarge", 8, 192)),
        *_family("H200", ("p5en.48xlarge", 8, 192)),
        *_family("B200", ("p6-b200.48xlarge", 8, 192)),
    ],
    "gcp": [
        *_family(
            "L4",
            ("g2-standard-8", 1, 8),
            *((f"g2-standard-{12 * n}", n, 12 * n) for n in (2, 4, 8)),
        ),
        *_family("A100-80G", *((f"a2-ultragpu-{n}g", n, 12 * n) for n in (1, 2, 4, 8))),
        *_family("A100-40G", *((f"a2-highgpu-{n}g", n, 12 * n) for n in (1, 2, 4, 8))),
        *_family("H100", ("a3-highgpu-8g", 8, 208)),
        *_family("H200", ("a3-ultragpu-8g", 8, 224)),
        *_family("B200", ("a4-highgpu-8g", 8, 224)),
    ],
}
# Prefill is bound by arithmetic and decode by memory bandwidth. Each default comes one GPU to a
# node, so that a pool grows by a worker and not by eight.
_DEFAULT_ACCELERATORS = {
    "aws": {"prefill": "L40S", "decode": "H100"},
    "gcp": {"prefill": "L4", "decode": "A100-80G"},
}
_WITHOUT_GPUS = {"aws": Instance("m6i.2xlarge", cpus=8), "gcp": Instance("n2-standard-8", cpus=8)}


def head_instance(cloud: str, node: NodeSettings) -> Instance:
    if node.instance_type is None:
        return _WITHOUT_GPUS[cloud]
    return Instance(node.instance_type, cpus=node.cpus or 1)


def pool_instance(cloud: str, group: NodeGroup) -> Instance:
    """The type that was asked for, or else the smallest that holds a worker of each pool."""
    name, pool, node, needed = group.pool_name, group.pool, group.node, group.least_gpus
    if node.instance_type:
        return _named(cloud, group, node.instance_type)
    if not needed and not node.gpus:
        return _WITHOUT_GPUS[cloud]
    accelerator = pool.accelerator or _DEFAULT_ACCELERATORS[cloud][pool.first_role]
    family = [each for each in _INSTANCES[cloud] if each.has(accelerator)]
    remedy = f"set deploy.pools.{name}.instance_type and gpus"
    if not family:
        known = ", ".join(dict.fromkeys(str(each.accelerator) for each in _INSTANCES[cloud]))
        raise SetupError(
            f"pools.{name}: no node type on {cloud} is known to have {accelerator}; "
            f"choose among {known}, or {remedy}"
        )
    wanted = node.gpus or needed
    if not (large_enough := [each for each in family if each.gpus >= wanted]):
        raise SetupError(
            f"pools.{name}: no node type on {cloud} has {wanted} {accelerator} GPUs, and a worker "
            f"runs on one node; the most is {max(each.gpus for each in family)}"
        )
    return min(large_enough, key=lambda each: each.gpus)


def _named(cloud: str, group: NodeGroup, kind: str) -> Instance:
    name, pool, node = group.pool_name, group.pool, group.node
    known = next((each for each in _INSTANCES[cloud] if each.name == kind), None)
    if known is None:
        if node.gpus is None and group.least_gpus:
            raise SetupError(
                f"set deploy.pools.{name}.gpus: Baton does not know how many GPUs {kind} has"
            )
        return Instance(kind, node.gpus or 0, node.cpus or 1, pool.accelerator)
    if pool.accelerator and not known.has(pool.accelerator):
        raise SetupError(
            f"pools.{name}.accelerator is {pool.accelerator}, and {kind} has {known.accelerator}"
        )
    if node.gpus not in (None, known.gpus):
        raise SetupError(f"deploy.pools.{name}.gpus is {node.gpus}, and {kind} has {known.gpus}")
    return known
