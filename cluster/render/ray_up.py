"""The file for Ray's cluster launcher."""

import shlex

from msgspec.structs import replace

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config import Config
from cluster.render import providers
from cluster.render.document import Document, Rendered
from cluster.render.environment import key_variables, on_every_interface
from cluster.render.groups import NodeGroup, keep_routers_off_pools, node_groups, pin_pools
from cluster.render.instances import pool_instance
from cluster.render.node_commands import DEPLOY_COMMAND, node_commands
from cluster.render.origin import Origin
from cluster.render.settings import DeploySettings
from cluster.render.shipment import local_file, pack, portable
from cluster.render.weights import check_weights_fit
from protocol.errors import SetupError

_PROVIDERS = {"aws": providers.aws, "gcp": providers.gcp, "hosts": providers.host_list}
_HEADING = [
    "Made by `baton render ray-up`. Change Baton's configuration, and not this file.",
    "  start:   ray up -y FILE",
    f"  update:  ray up -y --no-restart FILE && ray exec FILE '{DEPLOY_COMMAND}'",
    "  stop:    ray down -y FILE",
]
# UCX copies through shared memory within a node, and pins memory for RDMA between nodes.
_RUN_OPTIONS = ["--ipc=host", "--ulimit=memlock=-1", "--cap-add=IPC_LOCK"]
_WITH_GPUS = ["--gpus=all"]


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
    size_bytes = origin.weight_bytes(config)
    for group in groups:
        check_weights_fit(config, group, _accelerator(provider, group), size_bytes)
    shipment, config = pack(config, origin)
    launcher = {"cluster_name": deploy.name, **machines, "auth": _auth(deploy)}
    if deploy.image:
        _add_docker(launcher, deploy, groups)
    launcher |= {
        "file_mounts": shipment.mounts,
        "rsync_exclude": ["__pycache__", ".git"],
        **node_commands(config, groups, shipment, deploy.ray_version or origin.ray_version),
    }
    return Rendered(_HEADING, [launcher], shipment.notes)


def _check_engines(config: Config) -> None:
    for name, pool in config.pools.items():
        engine = pool.engine or config.engine
        needs_library = engine == "trtllm" or (engine == "auto" and pool.trtllm_only_keys())
        if needs_library and not config.deploy.image:
            raise SetupError(
                f"pools.{name} needs TensorRT-LLM: set deploy.image to an image built from "
                "deploy/Dockerfile"
            )


def _accelerator(provider: str, group: NodeGroup) -> str | None:
    if provider == "hosts":
        return group.pool.accelerator
    return pool_instance(provider, group.pool_name, group.pool, group.node).accelerator


def _auth(deploy: DeploySettings) -> Document:
    auth = {"ssh_user": deploy.ssh_user}
    if deploy.ssh_key:
        auth["ssh_private_key"] = portable(local_file("deploy.ssh_key", deploy.ssh_key))
    elif deploy.provider == "hosts":
        raise SetupError("set deploy.ssh_key: the head logs in to the other hosts with it")
    return auth


def _add_docker(launcher: Document, deploy: DeploySettings, groups: list[NodeGroup]) -> None:
    files = deploy.open_files_limit
    launcher["docker"] = docker = {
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
    for group in (each for each in groups if each.worker_gpus):
        if deploy.provider != "hosts":
            node_type = launcher["available_node_types"][group.name]
            node_type["docker"] = {"worker_run_options": _WITH_GPUS}
            continue
        for host in group.node.hosts:
            kind = "head" if host in deploy.head.hosts else "worker"
            docker[f"{kind}_run_options"] = _WITH_GPUS
