"""A RayService, and the NetworkPolicy that gives it a private network."""

import json

from msgspec.structs import replace

from cluster.config.schema import Config
from cluster.ray.serve_config import serve_config
from cluster.render.document import Document, Rendered, to_yaml
from cluster.render.environment import OBJECT_STORE_BYTES, key_variables, on_every_interface
from cluster.render.groups import NodeGroup, keep_routers_off_pools, node_groups, pin_pools
from cluster.render.kv_path import WorkerNodes, kv_path_warnings
from cluster.render.origin import Origin
from cluster.render.paths import is_within, move_paths
from cluster.render.pods import (
    DASHBOARD_PORT,
    HTTPS_FOLDER,
    RAY_METRICS_PORT,
    TLS_FOLDER,
    cluster_labels,
    head_pod,
    secret_variable,
    worker_pod,
)
from cluster.render.settings import DeploySettings
from cluster.render.weights import check_weights_fit, weight_bytes_by_pool
from protocol.errors import SetupError
from router.observability.metrics_server import PORTS_TRIED
from router.settings import HttpsSettings

_HEADING = [
    "Made by `baton render kuberay`, for `kubectl apply -f FILE` with KubeRay 1.5.1 or later.",
    "Change Baton's configuration, and not this file.",
]
_START_PARAMETERS = {"object-store-memory": str(OBJECT_STORE_BYTES)}
_EFA_RESOURCE = "vpc.amazonaws.com/efa"
_RDMA_REMEDY = (
    "To use RDMA, set deploy.kubernetes.rdma_resource to the resource that your nodes offer, "
    f"such as rdma/ib or {_EFA_RESOURCE}. If overrides already give the pods their devices, set "
    "deploy.rdma: true instead."
)


def render_kuberay(config: Config, origin: Origin) -> Rendered:
    deploy = config.deploy
    if not deploy.image:
        raise SetupError(
            "set deploy.image to an image built from deploy/Dockerfile, "
            "or from deploy/Dockerfile.vllm for engine vllm"
        )
    config = _with_pod_paths(pin_pools(on_every_interface(config)))
    # With Redis, routers beside the workers are what outlasts the head.
    if not deploy.kubernetes.redis_address:
        config = keep_routers_off_pools(config)
    groups, sizes_bytes = node_groups(config), weight_bytes_by_pool(config, origin.weight_bytes)
    for group in groups:
        check_weights_fit(config, group, group.pool.accelerator, sizes_bytes)
    worker_groups = [_worker_group(config, group) for group in groups]
    cluster = {
        "rayVersion": deploy.ray_version or origin.ray_version,
        # KubeRay makes the token, and keeps it in a Secret.
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        # Autoscaler v1 does not support label selectors.
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": 60 * deploy.idle_minutes},
        **_fault_tolerance(deploy),
        "headGroupSpec": {
            "rayStartParams": _START_PARAMETERS | {"num-gpus": "0"},
            "template": head_pod(config),
        },
        "workerGroupSpecs": worker_groups,
    }
    service = {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": _metadata(deploy),
        "spec": {
            # KubeRay would delete the old cluster, and cut its streams, 60 s after an upgrade.
            "rayClusterDeletionDelaySeconds": deploy.kubernetes.upgrade_grace_s,
            # KubeRay checks the head's proxy over plain HTTP, and that check could only fail.
            **({"excludeHeadPodFromServeSvc": True} if config.router.https else {}),
            "serveConfigV2": to_yaml(serve_config(config, host=config.router.host)),
            "rayClusterConfig": cluster,
        },
    }
    warnings = _warnings(config, groups, sum(each["maxReplicas"] for each in worker_groups))
    return Rendered(_HEADING, [service, _network_policy(config)], _notes(config), warnings)


def _with_pod_paths(config: Config) -> Config:
    def mounted(key: str, path: str) -> str:
        if not is_within(
            path, [*config.deploy.kubernetes.volume_claims, *config.deploy.shared_paths]
        ):
            raise SetupError(
                f"{key}: the pods will not have {path}; mount it with deploy.kubernetes."
                "volume_claims, or list it in deploy.shared_paths if the image has it"
            )
        return path

    if config.tls:
        # The names in a Secret of type kubernetes.io/tls, as cert-manager fills it.
        files = {"cert_file": "tls.crt", "key_file": "tls.key", "ca_file": "ca.crt"}
        paths = {key: f"{TLS_FOLDER}/{name}" for key, name in files.items()}
        config = replace(config, tls=replace(config.tls, **paths))
    if config.router.https:
        https = HttpsSettings(f"{HTTPS_FOLDER}/tls.crt", f"{HTTPS_FOLDER}/tls.key")
        config = replace(config, router=replace(config.router, https=https))
    return move_paths(config, mounted)


def _fault_tolerance(deploy: DeploySettings) -> Document:
    if not (address := deploy.kubernetes.redis_address):
        return {}
    password = {"valueFrom": secret_variable(deploy, "REDIS_PASSWORD", optional=False)}
    return {"gcsFaultToleranceOptions": {"redisAddress": address, "redisPassword": password}}


def _pod_gpus(group: NodeGroup) -> int:
    return group.least_gpus if group.node.gpus is None else group.node.gpus


def _worker_group(config: Config, group: NodeGroup) -> Document:
    gpus = _pod_gpus(group)
    fewest, most = group.node_bounds(gpus, "each of its pods")
    parameters = _START_PARAMETERS | {"num-gpus": str(gpus)}
    if custom := group.resources(gpus=0):
        # Quoted twice: KubeRay hands it to a shell, and Ray's autoscaler strips the outer layer.
        parameters["resources"] = json.dumps(json.dumps(custom))
    return {
        "groupName": group.name,
        "replicas": fewest,
        "minReplicas": fewest,
        "maxReplicas": most,
        "labels": group.pool.labels,
        "rayStartParams": parameters,
        "template": worker_pod(config, group, gpus),
    }


def _network_policy(config: Config) -> Document:
    deploy, settings = config.deploy, config.deploy.kubernetes
    own_pods = {"matchLabels": cluster_labels(deploy)}
    # Its Helm chart gives the operator the first label, and its plain manifests the second.
    operators = [
        {"podSelector": {"matchLabels": {label: "kuberay-operator"}}}
        | _namespace(settings.operator_namespace)
        for label in ("app.kubernetes.io/name", "app.kubernetes.io/component")
    ]
    api = _ports(*config.router.public_ports)
    if settings.client_namespaces:
        api["from"] = [_namespace(name) for name in settings.client_namespaces]
    rules = [
        # Ray, the workers' gRPC and NIXL all choose their ports as they start.
        {"from": [{"podSelector": own_pods}]},
        api,
        {"from": operators} | _ports(DASHBOARD_PORT, config.router.port),
    ]
    if settings.monitoring_namespace:
        rules.append({"from": [_namespace(settings.monitoring_namespace)]} | _metrics_ports(config))
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _metadata(deploy),
        "spec": {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": rules},
    }


def _metrics_ports(config: Config) -> Document:
    """The API's port lists the routers, each of which is then scraped on a port of its own."""
    if not (first := config.telemetry.metrics_port):
        raise SetupError("telemetry.metrics_port is 0, so the NetworkPolicy cannot name it")
    own = {"protocol": "TCP", "port": first, "endPort": min(first + PORTS_TRIED - 1, 65535)}
    return {"ports": [*_ports(config.router.port, RAY_METRICS_PORT)["ports"], own]}


def _ports(*numbers: int) -> Document:
    return {"ports": [{"protocol": "TCP", "port": number} for number in numbers]}


def _namespace(name: str | None) -> Document:
    """With no name, any namespace."""
    labels = {"matchLabels": {"kubernetes.io/metadata.name": name}} if name else {}
    return {"namespaceSelector": labels}


def _metadata(deploy: DeploySettings) -> Document:
    namespace = deploy.kubernetes.namespace
    return {"name": deploy.name} | ({"namespace": namespace} if namespace else {})


def _warnings(config: Config, groups: list[NodeGroup], most_pods: int) -> list[str]:
    nodes = WorkerNodes(
        most=most_pods,
        gpus_on_largest=max(map(_pod_gpus, groups)),
        are_pods=True,
        has_rdma=config.deploy.has_rdma,
        has_efa=config.deploy.kubernetes.rdma_resource == _EFA_RESOURCE,
        rdma_remedy=_RDMA_REMEDY,
    )
    return kv_path_warnings(config, groups, nodes)


def _notes(config: Config) -> list[str]:
    settings, notes = config.deploy.kubernetes, []
    needed = key_variables(config) + (["REDIS_PASSWORD"] if settings.redis_address else [])
    if needed:
        secret = settings.secret or f"{config.deploy.name}-secrets"
        notes.append(f"The pods wait until the Secret {secret} has {', '.join(needed)}")
    if port := config.router.grpc_port:
        notes.append(f"gRPC clients connect to {config.deploy.name}-head-svc:{port}")
    if settings.redis_address and config.router.min_replicas < 2:
        notes.append("A single router may go down with the head pod: set router.min_replicas to 2")
    return notes
