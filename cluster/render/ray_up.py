"""The file for Ray's cluster launcher."""

import shlex

from msgspec.structs import replace

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config.schema import Config
from cluster.render import providers
from cluster.render.cloud_checks import check_rdma_interfaces, cloud_warnings
from cluster.render.document import Document, Rendered
from cluster.render.environment import key_variables, on_every_interface
from cluster.render.file_mounts import local_file, pack, portable
from cluster.render.groups import NodeGroup, keep_routers_off_pools, node_groups, pin_pools
from cluster.render.instances import pool_instance
from cluster.render.kv_path import WorkerNodes, kv_path_warnings
from cluster.render.node_commands import DEPLOY_COMMAND, RDMA_DEVICES, node_commands
from cluster.render.origin import Origin
from cluster.render.settings import DeploySettings
from cluster.render.weights import check_weights_fit, weight_bytes_by_pool
from protocol.errors import SetupError
from worker.engines.registry import required_engine

_PROVIDERS = {"aws": providers.aws, "gcp": providers.gcp, "hosts": providers.host_list}
_HEADING = [
    "Made by `baton render ray-up`. Change Baton's configuration, and not this file.",
    "  start:   ray up -y FILE",
    f"  update:  ray up -y --no-restart FILE && ray exec FILE '{DEPLOY_COMMAND}'",
    "  stop:    ray down -y FILE",
]
# UCX copies through shared memory within a node, and pins memory for RDMA between nodes.
_RUN_OPTIONS = ["--ipc=host", "--ulimit=memlock=-1", "--cap-add=IPC_LOCK"]
_RDMA_REMEDIES = {
    "hosts": "If the hosts have InfiniBand or RoCE, set deploy.rdma: true.",
    "aws": "To use EFA, give the pools EFA interfaces and set deploy.rdma: true.",
    "gcp": "To use RDMA, give the pools RDMA interfaces and set deploy.rdma: true.",
}


def render_ray_up(config: Config, origin: Origin) -> Rendered:
    provider = config.deploy.provider or ("hosts" if config.deploy.head.hosts else None)
    if provider is None:
        raise SetupError("set deploy.provider to aws or gcp, or list hosts in deploy.head.hosts")
    deploy = replace(config.deploy, provider=provider)
    config = pin_pools(on_every_interface(replace(config, deploy=deploy)))
    if provider != "hosts":
        config = keep_routers_off_pools(config)
    check_gpu_budget(config)
    key_variables(config)
    _check_engines(config)
    groups = node_groups(config)
    machines = _PROVIDERS[provider](config, groups)
    if deploy.rdma and provider != "hosts":
        check_rdma_interfaces(provider, groups)
    sizes_bytes = weight_bytes_by_pool(config, origin.weight_bytes)
    for group in groups:
        check_weights_fit(config, group, _accelerator(provider, group), sizes_bytes)
    mounts, config = pack(config, origin)
    launcher = {"cluster_name": deploy.name, **machines, "auth": _auth(deploy)}
    if deploy.image:
        _add_docker(launcher, deploy, groups)
    launcher |= {
        "file_mounts": mounts.mounts,
        "rsync_exclude": ["__pycache__", ".git"],
        **node_commands(config, groups, mounts, deploy.ray_version or origin.ray_version),
    }
    warnings = _warnings(provider, config, groups, machines)
    return Rendered(_HEADING, [launcher], mounts.notes, warnings)


def _warnings(
    provider: str, config: Config, groups: list[NodeGroup], machines: Document
) -> list[str]:
    deploy = config.deploy
    if provider == "hosts":
        most_nodes = sum(len(group.node.hosts) for group in groups)
        gpus, others = max(group.node.gpus or group.least_gpus for group in groups), []
    else:
        most_nodes = machines["max_workers"]
        gpus = max(pool_instance(provider, group).gpus for group in groups)
        others = cloud_warnings(provider, config, groups)
    has_rdma = deploy.rdma or any(RDMA_DEVICES in option for option in deploy.docker_options)
    nodes = WorkerNodes(
        most=most_nodes,
        gpus_on_largest=gpus,
        are_pods=False,
        has_rdma=has_rdma,
        has_efa=has_rdma and provider == "aws",
        rdma_remedy=_RDMA_REMEDIES[provider],
    )
    return [*others, *kv_path_warnings(config, groups, nodes)]


def _check_engines(config: Config) -> None:
    for name, pool in config.all_pools().items():
        dependency = required_engine(pool.engine or config.engine, pool).dependency
        if dependency and not config.deploy.image:
            raise SetupError(
                f"{config.pool_key(name)} needs {dependency.title}: set deploy.image to an image "
                f"built from {dependency.dockerfile}"
            )


def _accelerator(provider: str, group: NodeGroup) -> str | None:
    if provider == "hosts":
        return group.pool.accelerator
    return pool_instance(provider, group).accelerator


def _auth(deploy: DeploySettings) -> Document:
    auth = {"ssh_user": deploy.ssh_user}
    if deploy.ssh_key:
        auth["ssh_private_key"] = portable(local_file("deploy.ssh_key", deploy.ssh_key))
    elif deploy.provider == "hosts":
        raise SetupError("set deploy.ssh_key: the head logs in to the other hosts with it")
    return auth


def _add_docker(launcher: Document, deploy: DeploySettings, groups: list[NodeGroup]) -> None:
    files = deploy.open_files_limit
    docker: Document = {
        "image": deploy.image,
        "container_name": deploy.name,
        "disable_shm_size_detection": True,
        "run_options": [
            *_RUN_OPTIONS,
            f"--ulimit=nofile={files}:{files}",
            # So that the weights outlast the container.
            "--volume=baton-hub-cache:/root/.cache/huggingface",
            *(f"--volume={path}:{path}" for path in deploy.shared_paths),
            *map(shlex.quote, deploy.docker_options),
        ],
    }
    launcher["docker"] = docker
    for group in groups:
        options = ["--gpus=all"] if group.least_gpus else []
        if deploy.rdma:
            options.append(f"--device={RDMA_DEVICES}")
        if not options:
            continue
        if deploy.provider != "hosts":
            launcher["available_node_types"][group.name]["docker"] = {"worker_run_options": options}
            continue
        for host in group.node.hosts:
            key = "head_run_options" if host in deploy.head.hosts else "worker_run_options"
            docker[key] = [*dict.fromkeys([*docker.get(key, []), *options])]
