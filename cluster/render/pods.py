"""The pods of a RayService."""

import math

from cluster.config.schema import Config
from cluster.render.document import Document, merged
from cluster.render.environment import (
    CLUSTER_SECRET,
    GCS_PORT,
    HUB_TOKEN,
    TRACE_HEADERS,
    key_variables,
    node_environment,
)
from cluster.render.groups import NodeGroup
from cluster.render.settings import DeploySettings, NodeSettings
from protocol.errors import SetupError
from worker.engines.registry import required_engine
from worker.settings import PoolSettings

DASHBOARD_PORT = 8265
RAY_METRICS_PORT = 8080
TLS_FOLDER = "/etc/baton/tls"
HTTPS_FOLDER = "/etc/baton/https"
_AGENT_PORT = 52365
_GPU = "nvidia.com/gpu"
_KUBERAY_OPEN_FILES = 65536
# Ray stops draining this long before Kubernetes would kill the pod, to end its processes itself.
_EXIT_S = 10
_HEAD_CPUS, _HEAD_MEMORY_GIB = 4, 16
# For each GPU. Weights pass through host memory as they load.
_WORKER_CPUS, _WORKER_MEMORY_GIB = 6, 48
# The label that NVIDIA's GPU feature discovery gives a node, and its values by Ray's names.
_PRODUCT_LABEL = "nvidia.com/gpu.product"
_A100_40G = ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"]
_A100_80G = ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"]
_PRODUCTS = {
    "L4": ["NVIDIA-L4"],
    "L40S": ["NVIDIA-L40S"],
    "A10G": ["NVIDIA-A10G"],
    "A100": _A100_40G + _A100_80G,
    "A100-40G": _A100_40G,
    "A100-80G": _A100_80G,
    "H100": ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"],
    "H200": ["NVIDIA-H200", "NVIDIA-H200-NVL"],
    "B200": ["NVIDIA-B200"],
}
# Best first. Only preferred, as a cluster may have none of them.
_PREFERRED = {"prefill": ("H100", "L40S"), "decode": ("H200", "H100", "A100-80G")}


def cluster_labels(deploy: DeploySettings) -> dict[str, str]:
    """Ours and not KubeRay's, whose label of the cluster changes with each upgrade."""
    return {"baton/cluster": deploy.name}


def secret_variable(deploy: DeploySettings, name: str, *, optional: bool) -> Document:
    secret = deploy.kubernetes.secret or f"{deploy.name}-secrets"
    return {"secretKeyRef": {"name": secret, "key": name, "optional": optional}}


def head_pod(config: Config) -> Document:
    node = config.deploy.head
    size = (node.cpus or _HEAD_CPUS, node.memory_gib or _HEAD_MEMORY_GIB)
    container = _container(config, "ray-head", *size, gpus=0, env={})
    # Without the file, Ray asks three metadata addresses which cloud it is on.
    container |= _before_ray_starts(config.deploy, "echo {} > ~/ray_bootstrap_config.yaml")
    container["ports"] += [
        {"name": "gcs-server", "containerPort": GCS_PORT},
        {"name": "dashboard", "containerPort": DASHBOARD_PORT},
    ]
    # Not Serve's health: KubeRay deploys the application only once the head is ready.
    container["readinessProbe"] = _probe("/api/healthz", _AGENT_PORT, failures=10)
    # It keeps Kubernetes' short grace period: a head never goes idle, so it would wait out a long
    # one, and its replacement could not start meanwhile.
    return _pod(config, node, container, {})


def worker_pod(config: Config, group: NodeGroup, gpus: int) -> Document:
    node, shares = group.node, max(1, gpus)
    settings = config.deploy.kubernetes
    offloaded_gib = math.ceil(max(_host_kv_gib(config, p) for p in group.pools.values()) * gpus)
    memory_gib = node.memory_gib or _WORKER_MEMORY_GIB * shares + offloaded_gib
    # On SIGTERM Ray drains the node for this long, which is otherwise 30 s.
    drain_s = max(0, settings.termination_grace_s - _EXIT_S)
    env = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(drain_s)}
    cpus = node.cpus or _WORKER_CPUS * shares
    container = _container(config, "ray-worker", cpus, memory_gib, gpus, env)
    container = merged(container, _rdma(config.deploy, group)) | _before_ray_starts(config.deploy)
    # The Service sends clients to ready pods, and Serve runs its proxy only beside a replica.
    container["readinessProbe"] = _probe("/-/healthz", config.router.port, failures=2)
    if config.router.https:
        container["readinessProbe"]["httpGet"]["scheme"] = "HTTPS"
    spec: Document = {"terminationGracePeriodSeconds": settings.termination_grace_s}
    if gpus:
        spec["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
        if not node.node_selector:
            spec["affinity"] = {"nodeAffinity": _node_affinity(group)}
    return _pod(config, node, container, spec)


def _host_kv_gib(config: Config, pool: PoolSettings) -> float:
    engine = required_engine(pool.engine or config.engine, pool)
    return pool.host_kv_cache_gib or engine.default_host_kv_cache_gib


def _before_ray_starts(deploy: DeploySettings, *commands: str) -> Document:
    """KubeRay runs a container's `args`, then `ulimit` and `ray start`, all in one bash."""
    if (limit := deploy.open_files_limit) != _KUBERAY_OPEN_FILES:
        # Before 1.7, KubeRay ignores RAY_START_ULIMIT_OPEN_FILES and passes its own number to
        # `ulimit`. A function of that name takes the call, whatever the version.
        refusal = f"echo 'This node does not allow a deploy.open_files_limit of {limit}.' >&2"
        commands += (f"ulimit() {{ builtin ulimit -n {limit} || {{ {refusal}; exit 1; }}; }}",)
    return {"args": [" && ".join(commands)]} if commands else {}


def _rdma(deploy: DeploySettings, group: NodeGroup) -> Document:
    """What a worker's container needs for RDMA: devices, and the right to lock its KV pool."""
    resource, key = deploy.kubernetes.rdma_resource, f"deploy.pools.{group.pool_name}"
    if resource is None and group.node.rdma_devices:
        raise SetupError(f"{key}.rdma_devices needs deploy.kubernetes.rdma_resource")
    if not deploy.has_rdma:
        return {}
    container: Document = {"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    if resource:
        devices = {resource: group.node.rdma_devices or 1}
        container["resources"] = {"requests": devices, "limits": devices}
    elif not group.node.overrides:
        raise SetupError(
            f"deploy.rdma is set, but the pods of pools.{group.pool_name} would have no RDMA "
            f"device: set deploy.kubernetes.rdma_resource, or give them one in {key}.overrides"
        )
    return container


def _node_affinity(group: NodeGroup) -> Document:
    def term(accelerator: str) -> Document:
        values = _PRODUCTS[accelerator]
        return {"matchExpressions": [{"key": _PRODUCT_LABEL, "operator": "In", "values": values}]}

    wanted = group.pool.accelerator
    if wanted is None:
        return {
            "preferredDuringSchedulingIgnoredDuringExecution": [
                {"weight": 100 - 30 * rank, "preference": term(accelerator)}
                for rank, accelerator in enumerate(_PREFERRED[group.pool.first_role])
            ]
        }
    if wanted not in _PRODUCTS:
        raise SetupError(
            f"pools.{group.pool_name}: Baton does not know the node label for {wanted}; "
            f"set deploy.pools.{group.pool_name}.node_selector"
        )
    return {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term(wanted)]}}


def _container(
    config: Config, name: str, cpus: int, memory_gib: int, gpus: int, env: dict[str, str]
) -> Document:
    deploy = config.deploy
    open_files = {"RAY_START_ULIMIT_OPEN_FILES": str(deploy.open_files_limit)}
    plain = env | node_environment(config) | open_files
    if not gpus:
        # NVIDIA's images otherwise see every GPU of the node.
        plain["NVIDIA_VISIBLE_DEVICES"] = "void"
    optional = dict.fromkeys((HUB_TOKEN, CLUSTER_SECRET, TRACE_HEADERS), True)
    optional |= dict.fromkeys(key_variables(config), False)
    requests: Document = {"cpu": cpus, "memory": f"{memory_gib}Gi"} | ({_GPU: gpus} if gpus else {})
    # KubeRay puts each of the head's ports in the head's Service, but only `serve` in Serve's.
    ports = {
        "serve": config.router.port,
        "grpc": config.router.grpc_port,
        "metrics": RAY_METRICS_PORT,
    }
    return {
        "name": name,
        "image": deploy.image,
        "env": [
            # Kubernetes would expand $(NAME).
            *({"name": key, "value": value.replace("$", "$$")} for key, value in plain.items()),
            *(
                {"name": key, "valueFrom": secret_variable(deploy, key, optional=is_optional)}
                for key, is_optional in optional.items()
            ),
        ],
        "ports": [{"name": key, "containerPort": port} for key, port in ports.items() if port],
        "resources": {"requests": requests, "limits": requests},
        "startupProbe": _probe("/api/healthz", _AGENT_PORT, failures=120),
        # Ten minutes, which is also how long a worker waits for a head that is being replaced.
        "livenessProbe": _probe("/api/healthz", _AGENT_PORT, failures=120),
    }


def _probe(path: str, port: int, *, failures: int) -> Document:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": 5,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _pod(config: Config, node: NodeSettings, container: Document, extra: Document) -> Document:
    deploy = config.deploy
    # A container's own 64 MiB would hold neither Ray's object store nor UCX's and NCCL's buffers.
    volumes: dict[str, Document] = {
        "/dev/shm": {"name": "shared-mem", "emptyDir": {"medium": "Memory"}}
    }
    if config.tls:
        secret = deploy.kubernetes.tls_secret or f"{deploy.name}-tls"
        volumes[TLS_FOLDER] = {"name": "baton-tls", "secret": {"secretName": secret}}
    if config.router.https:
        secret = deploy.kubernetes.https_secret or f"{deploy.name}-https"
        volumes[HTTPS_FOLDER] = {"name": "baton-https", "secret": {"secretName": secret}}
    for number, (folder, claim) in enumerate(deploy.kubernetes.volume_claims.items()):
        volumes[folder] = {"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}}
    mounts = [{"name": volume["name"], "mountPath": folder} for folder, volume in volumes.items()]
    spec: Document = {
        "containers": [container | {"volumeMounts": mounts}],
        "volumes": [*volumes.values()],
    }
    if secrets := deploy.kubernetes.image_pull_secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in secrets]
    annotations = {"annotations": node.annotations} if node.annotations else {}
    selector = {"nodeSelector": node.node_selector} if node.node_selector else {}
    overrides = dict(node.overrides)
    # An entry of a list is replaced whole, and nobody wants to write Ray's container out again.
    changes = overrides.pop("container", None) or {}
    if not isinstance(changes, dict):
        raise SetupError("overrides.container must be a mapping of a container's fields")
    spec["containers"] = [merged(spec["containers"][0], changes)]
    return {
        "metadata": {"labels": cluster_labels(deploy)} | annotations,
        "spec": merged(spec | selector | extra, overrides),
    }
