"""The `deploy` section of the configuration file."""

import ipaddress
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import msgspec

from protocol.settings import Count, PositiveInt, Settings

Provider = Literal["aws", "gcp", "hosts"]

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Short enough for the names that GCP and KubeRay make from it.
_CLUSTER_NAME = re.compile(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?")
# Ray puts these into shell commands as they are.
_USER = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@-]*")
_FOLDER = re.compile(r"(/[\w.+@-]+)+/?")
_VERSION = re.compile(r"\d+\.\d+\.\d+\w*")
_KUBERNETES_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?")
_DEVICE_RESOURCE = re.compile(rf"{_KUBERNETES_NAME.pattern}/[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.A)
# Routers drain for at most a day, so a longer wait would save no stream.
_GraceSeconds = Annotated[int, msgspec.Meta(ge=0, le=24 * 3600)]


def _require(pattern: re.Pattern[str], values: Iterable[str | None], rule: str) -> None:
    for value in values:
        if value is not None and not pattern.fullmatch(value):
            raise ValueError(f"{rule}, not {value!r}")


def _require_parsed(parse: Callable[[str], object], values: Iterable[str], rule: str) -> None:
    for value in values:
        try:
            parse(value)
        except ValueError:
            raise ValueError(f"{rule}, not {value!r}") from None


class NodeSettings(Settings, frozen=True):
    """One kind of node: the head's, or a pool's."""

    # Another pool, on whose nodes this pool's workers run. They then have no nodes of their own.
    share_nodes_with: str | None = None
    hosts: list[str] = msgspec.field(default_factory=list)
    instance_type: str | None = None
    # Of one node, or one pod.
    gpus: Count | None = None
    cpus: PositiveInt | None = None
    memory_gib: PositiveInt | None = None
    disk_gib: PositiveInt = 500
    spot: bool = False
    max_nodes: PositiveInt | None = None
    node_selector: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    # How many of `kubernetes.rdma_resource` a pod asks for. By default, one.
    rdma_devices: PositiveInt | None = None
    # Merged into the provider's `node_config`, or into the pod's `spec`.
    overrides: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_parsed(ipaddress.IPv4Address, self.hosts, "hosts takes IPv4 addresses")


class KubernetesSettings(Settings, frozen=True):
    namespace: str | None = None
    # The names of Secrets. By default, the cluster's name with -secrets, -tls and -https.
    secret: str | None = None
    tls_secret: str | None = None
    https_secret: str | None = None
    # A folder in the pods, and the PersistentVolumeClaim that is mounted there.
    volume_claims: dict[str, str] = msgspec.field(default_factory=dict)
    # Who the NetworkPolicy admits. With no client_namespaces, anyone may call the API.
    client_namespaces: list[str] = msgspec.field(default_factory=list)
    monitoring_namespace: str | None = None
    operator_namespace: str | None = None
    # Turns on GCS fault tolerance.
    redis_address: str | None = None
    image_pull_secrets: list[str] = msgspec.field(default_factory=list)
    # The name under which a device plugin offers RDMA devices, such as rdma/ib.
    rdma_resource: str | None = None
    # How long the old cluster's streams may go on after an upgrade has moved new requests away.
    upgrade_grace_s: _GraceSeconds = 600
    # How long a worker's pod may drain once it is deleted. A worker drains for up to 600 s.
    termination_grace_s: _GraceSeconds = 630

    def __post_init__(self) -> None:
        namespaces = (self.namespace, self.monitoring_namespace, self.operator_namespace)
        claims = self.volume_claims.values()
        secrets = (self.secret, self.tls_secret, self.https_secret, *self.image_pull_secrets)
        names = (*namespaces, *self.client_namespaces, *secrets, *claims)
        _require(_KUBERNETES_NAME, names, "Kubernetes' names take a-z, 0-9, dots and -")
        _require(_FOLDER, self.volume_claims, "the keys of volume_claims are absolute paths")
        _require(
            _DEVICE_RESOURCE, [self.rdma_resource], "rdma_resource takes a name such as rdma/ib"
        )
        if self.rdma_resource == "nvidia.com/gpu":
            raise ValueError("rdma_resource takes the resource of RDMA devices, not that of GPUs")
        if "@" in (self.redis_address or ""):
            raise ValueError("redis_address must hold no password: that goes in the Secret")


class DeploySettings(Settings, frozen=True):
    name: str = "baton"
    head: NodeSettings = NodeSettings()
    pools: dict[str, NodeSettings] = msgspec.field(default_factory=dict)
    image: str | None = None
    # By default, that of the machine that renders.
    ray_version: str | None = None
    env: dict[str, str] = msgspec.field(default_factory=dict)
    idle_minutes: Count = 5
    # The pools' nodes have RDMA devices, which the workers are to be given.
    rdma: bool = False
    kubernetes: KubernetesSettings = KubernetesSettings()

    # The rest is for `ray up` alone.
    provider: Provider | None = None
    zone: str | None = None
    project: str | None = None
    machine_image: str | None = None
    api_cidrs: list[str] = msgspec.field(default_factory=list)
    ssh_user: str = "ubuntu"
    ssh_key: str | None = None
    # A checkout, a wheel or a git+ URL. By default, what the running Baton was installed from.
    package: str | None = None
    python: str = "python3"
    docker_options: list[str] = msgspec.field(default_factory=list)
    # Run on the host before the image is pulled, whereas setup_commands run in the container.
    initialization_commands: list[str] = msgspec.field(default_factory=list)
    setup_commands: list[str] = msgspec.field(default_factory=list)
    secrets_file: str | None = None
    # Folders that every node has already, so that nothing in them is copied.
    shared_paths: list[str] = msgspec.field(default_factory=list)
    open_files_limit: Annotated[int, msgspec.Meta(ge=1024)] = 65536

    def __post_init__(self) -> None:
        _require(_CLUSTER_NAME, [self.name], "name takes up to 30 of a-z, 0-9 and -")
        _require(_IMAGE, [self.image], "image takes a container image's name")
        _require(_USER, [self.ssh_user], "ssh_user takes a user's name")
        _require(_VERSION, [self.ray_version], "ray_version takes a version such as 2.55.1")
        _require(VARIABLE, self.env, "the keys of env are names of variables")
        _require(_FOLDER, self.shared_paths, "shared_paths takes absolute paths with no spaces")
        _require_parsed(ipaddress.IPv4Network, self.api_cidrs, "api_cidrs takes IPv4 ranges")
        if self.image and self.package:
            raise ValueError("give either image or package, not both")
        if len(self.head.hosts) > 1:
            raise ValueError("head.hosts takes one host")
        if self.head.share_nodes_with or self.head.rdma_devices:
            raise ValueError("share_nodes_with and rdma_devices are for pools, not for the head")
        for name, node in self.pools.items():
            if node.share_nodes_with and node != NodeSettings(node.share_nodes_with):
                raise ValueError(
                    f"pools.{name} has share_nodes_with, and so has no nodes of its own: "
                    f"move its other keys to pools.{node.share_nodes_with}"
                )

    @property
    def has_rdma(self) -> bool:
        return self.rdma or self.kubernetes.rdma_resource is not None
