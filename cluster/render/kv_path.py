"""Warns when a rendered cluster will send KV over TCP, which UCX falls back to silently."""

from dataclasses import dataclass

from cluster.config.schema import Config
from cluster.render.groups import NodeGroup
from cluster.render.node_commands import RDMA_DEVICES
from cluster.render.settings import NodeSettings

_COST = "which can make disaggregated serving slower than aggregated serving"
_MANUAL = 'See "How KV travels" in docs/deploying.md.'
# The names and aliases in UCX_TLS that stand for an RDMA transport start with one of these.
_RDMA_TRANSPORTS = ("ib", "rc", "dc", "ud", "srd")
_CUDA_IPC_TRANSPORTS = {"cuda", "cuda_ipc"}


@dataclass(frozen=True)
class WorkerNodes:
    """The Ray nodes that may hold workers. Under KubeRay they are pods."""

    most: int
    gpus_on_largest: int
    are_pods: bool
    has_rdma: bool
    has_efa: bool
    # A sentence that says how to give them RDMA.
    rdma_remedy: str


def kv_path_warnings(config: Config, groups: list[NodeGroup], nodes: WorkerNodes) -> list[str]:
    # KV moves only between the workers of one model.
    models = config.by_model().values()
    if all(sum(pool.most_replicas for pool in each.pools.values()) < 2 for each in models):
        return []
    if cause := _setting_that_forces_tcp(config, nodes):
        return [f"KV will go over TCP, {_COST}, because {cause}. {_MANUAL}"]
    if nodes.most == 1:
        return []
    if nodes.has_rdma:
        return _slow_rdma_warnings(config, nodes)
    kind, where = ("pod", "pods, even on one node") if nodes.are_pods else ("node", "nodes")
    return [
        f"KV will go over TCP between {where}, {_COST}. {nodes.rdma_remedy} Without RDMA, keep all "
        f"workers in one {kind}, where they use CUDA IPC: {_one_node_remedy(groups)}. {_MANUAL}"
    ]


def tcp_cause(config: Config) -> str | None:
    """Why KV would go over TCP between one model's pools, whichever tool deploys them."""
    deploy = config.deploy
    owners = {
        deploy.pools.get(name, NodeSettings()).share_nodes_with or name
        for name in config.deployed_pools()
    }
    node = deploy.pools.get(min(owners), NodeSettings())
    is_one_node = len(owners) == 1 and 1 in (len(node.hosts), node.max_nodes)
    has_rdma = deploy.has_rdma or any(RDMA_DEVICES in option for option in deploy.docker_options)
    nodes = WorkerNodes(1 if is_one_node else 2, 1, False, has_rdma, False, "")
    if cause := _setting_that_forces_tcp(config, nodes):
        return cause
    if is_one_node or has_rdma:
        return None
    return (
        "its workers would be on several nodes without RDMA. If the nodes have RDMA, set "
        "deploy.rdma, or deploy.kubernetes.rdma_resource"
    )


def _one_node_remedy(groups: list[NodeGroup]) -> str:
    *others, kept = groups
    steps = [
        f"set deploy.pools.{name} to {{share_nodes_with: {kept.pool_name}}}"
        for group in others
        for name in group.pools
    ]
    limit = "one host" if kept.node.hosts else "max_nodes: 1"
    steps.append(f"give deploy.pools.{kept.pool_name} {limit} and enough gpus for every worker")
    return ", and ".join(steps)


def _setting_that_forces_tcp(config: Config, nodes: WorkerNodes) -> str | None:
    if config.transfer.transport == "grpc":
        return "transfer.transport is grpc. Leave that key out to use NIXL"
    if config.transfer.backend != "UCX":
        return None
    allows_rdma, allows_cuda_ipc = _allowed_transports(config.deploy.env.get("UCX_TLS", "all"))
    if nodes.most == 1 and (allows_cuda_ipc or not nodes.gpus_on_largest):
        return None
    if nodes.most == 1 and not (nodes.has_rdma and allows_rdma):
        return "deploy.env.UCX_TLS does not allow cuda_ipc. Leave that variable out"
    if nodes.has_rdma and not allows_rdma:
        return "deploy.env.UCX_TLS allows no RDMA transport. Leave that variable out"
    if nodes.has_rdma and _listed_rdma_devices(config) == 0:
        return (
            "deploy.env.UCX_NET_DEVICES names no RDMA device. "
            "Add each of them with its port, such as mlx5_0:1"
        )
    return None


def _slow_rdma_warnings(config: Config, nodes: WorkerNodes) -> list[str]:
    if config.transfer.backend != "UCX":
        return []
    if nodes.has_efa:
        return [
            "The workers have EFA devices, for which NIXL advises its libfabric backend and not "
            f"UCX. Set transfer.backend: LIBFABRIC. {_MANUAL}"
        ]
    if nodes.gpus_on_largest > 1 and _listed_rdma_devices(config) == 1:
        return [
            "deploy.env.UCX_NET_DEVICES names one RDMA device, so the KV of "
            f"{nodes.gpus_on_largest} GPUs will share its bandwidth. If the nodes have more "
            "devices, list them all or leave the variable out, and UCX will choose among them."
        ]
    return []


def _allowed_transports(ucx_tls: str) -> tuple[bool, bool]:
    """Whether that value of UCX_TLS allows RDMA, and whether it allows CUDA IPC."""
    names = set(ucx_tls.removeprefix("^").split(","))
    if ucx_tls.startswith("^"):
        return "ib" not in names, not names & _CUDA_IPC_TRANSPORTS
    if "all" in names:
        return True, True
    return any(n.startswith(_RDMA_TRANSPORTS) for n in names), bool(names & _CUDA_IPC_TRANSPORTS)


def _listed_rdma_devices(config: Config) -> int | None:
    """How many UCX_NET_DEVICES limits UCX to. None if it is no list of allowed devices."""
    devices = config.deploy.env.get("UCX_NET_DEVICES", "all")
    if devices == "all" or devices.startswith("^"):
        return None
    # An RDMA device is named with its port, and a network interface without one.
    return sum(":" in name for name in devices.split(","))
