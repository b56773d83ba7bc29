"""Every private name of Ray and Ray Serve that Baton relies on.

Ray may move these names in any release. Each is looked up when it is needed, and `check_ray` looks
them up before anything starts, so that an unsupported release fails with a clear message. Nothing
else in Baton spells out a private Ray name, and a test keeps it so.
"""

import asyncio
import inspect
import pkgutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from protocol.errors import SetupError


@dataclass(frozen=True)
class PrivateName:
    # In the form `module:attribute`, where the attribute may have dots.
    path: str
    # What Baton needs the name for. It completes the sentence "Baton cannot ...".
    purpose: str
    # For a function or a class, the parameters that Baton passes or intercepts.
    parameters: tuple[str, ...] = ()
    # For a function, the attributes and keys that its code must use. This is how an attribute
    # that only a constructor sets is checked without making an instance.
    mentions: tuple[str, ...] = ()

    def get(self) -> Any:
        """Raises SetupError if the installed Ray lacks the name or has changed it."""
        name = self.path.replace(":", ".")
        try:
            found = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError):
            raise unsupported_ray(f"{name} is missing", self.purpose) from None
        for parameter in self.parameters:
            if parameter not in inspect.signature(found).parameters:
                raise unsupported_ray(f"{name} takes no {parameter}", self.purpose)
        for word in self.mentions:
            code = inspect.unwrap(found).__code__
            if word not in (*code.co_names, *code.co_consts):
                raise unsupported_ray(f"{name} no longer uses {word}", self.purpose)
        return found

    def replace(self, value: Any) -> None:
        """Patches Ray in this process."""
        owner, _, attribute = self.path.replace(":", ":.").rpartition(".")
        setattr(pkgutil.resolve_name(owner.replace(":.", ":")), attribute, value)


def unsupported_ray(difference: str, purpose: str) -> SetupError:
    return SetupError(
        f"Baton cannot {purpose} with Ray {version('ray')}, because {difference}. "
        "Install a release of Ray from 2.55.1 to 2.61"
    )


def check_ray() -> None:
    """Raises SetupError unless the installed Ray has all that every kind of cluster needs."""
    for name in list(globals().values()):
        # Only the embedded cluster needs the others, and `loopback.confine` checks them there.
        if isinstance(name, PrivateName) and name.purpose != KEEP_ON_LOOPBACK:
            name.get()


_SERVE = "ray.serve._private"

# Starting Ray.

_INIT = PrivateName("ray:init", "start a private cluster", mentions=("_temp_dir",))


def init_in_folder(folder: str, **options: Any) -> None:
    """`ray.init`, with Ray's sockets and logs under `folder`."""
    _INIT.get()(_temp_dir=folder, **options)


# Ray's key-value store.

_USE_STORE = "use Ray's key-value store"
_STORE = PrivateName("ray.experimental.internal_kv:internal_kv_get_gcs_client", _USE_STORE)
# The client forwards each call to this class.
_STORE_PUT = PrivateName("ray._raylet:InnerGcsClient.internal_kv_put", _USE_STORE)
_STORE_GET = PrivateName("ray._raylet:InnerGcsClient.internal_kv_get", _USE_STORE)
_STORE_MULTI_GET = PrivateName("ray._raylet:InnerGcsClient.internal_kv_multi_get", _USE_STORE)
_STORE_KEYS = PrivateName("ray._raylet:InnerGcsClient.internal_kv_keys", _USE_STORE)
_STORE_DELETE = PrivateName("ray._raylet:InnerGcsClient.internal_kv_del", _USE_STORE)


class KeyValueStore:
    """One namespace of the store. Each call blocks, and raises RayError if it fails."""

    def __init__(self, namespace: bytes, timeout_s: float | None, gcs_client: Any = None) -> None:
        self._client: Any = gcs_client or _STORE.get()()
        self._options = {"namespace": namespace, "timeout": timeout_s}

    def put(self, key: bytes, value: bytes, *, overwrite: bool = True) -> None:
        self._client.internal_kv_put(key, value, overwrite, **self._options)

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._client.internal_kv_get(key, **self._options)
        return value

    def with_prefix(self, prefix: bytes) -> dict[bytes, bytes]:
        keys = self._client.internal_kv_keys(prefix, **self._options)
        return dict(self._client.internal_kv_multi_get(keys, **self._options)) if keys else {}

    def delete(self, key: bytes) -> None:
        self._client.internal_kv_del(key, False, **self._options)


# Serve's client. The public way to submit a declarative config is the dashboard, which may be off.

_USE_CLIENT = "deploy to Serve"
_CLIENT = PrivateName(
    "ray.serve.context:_get_global_client", _USE_CLIENT, ("raise_if_no_controller_running",)
)
_CLIENT_CLASS = f"{_SERVE}.client:ServeControllerClient"
_DEPLOY_APPS = PrivateName(f"{_CLIENT_CLASS}.deploy_apps", _USE_CLIENT)
_SERVE_DETAILS = PrivateName(f"{_CLIENT_CLASS}.get_serve_details", _USE_CLIENT)
_SERVE_STATUS = PrivateName(f"{_CLIENT_CLASS}.get_serve_status", _USE_CLIENT)
_HTTP_CONFIG = PrivateName(f"{_CLIENT_CLASS}.http_config", _USE_CLIENT)


def is_serve_running() -> bool:
    return _CLIENT.get()(raise_if_no_controller_running=False) is not None


def deploy_applications(config: Any) -> None:
    """Submits a `ServeDeploySchema`, and returns without waiting for its replicas."""
    _DEPLOY_APPS.get()(_CLIENT.get()(), config)


def serve_details() -> dict[str, Any]:
    """The document that Serve's REST API returns for GET /api/serve/applications/."""
    return dict(_SERVE_DETAILS.get()(_CLIENT.get()()))


def keep_alive_timeout_s() -> int:
    return int(_CLIENT.get()().http_config.keep_alive_timeout_s)


def deployment_messages(app_name: str) -> dict[str, str]:
    """Serve's status message for each deployment of one application.

    The public `serve.status` holds the GIL for 30 ms or more, which would stall a router's streams.
    """
    status = _SERVE_STATUS.get()(_CLIENT.get()(), app_name)
    return {each.name: each.message for each in status.deployment_statuses}


def application_status(app_name: str) -> tuple[str, str]:
    """The status of the application as a whole, such as DEPLOY_FAILED, and its message."""
    status = _SERVE_STATUS.get()(_CLIENT.get()(), app_name).app_status
    return status.status.value, status.message


# Ray's table of actors.

_FIND_UNPLACED = "tell which replicas have no node"
_ACTORS = PrivateName("ray._private.state:actors", _FIND_UNPLACED, ("actor_state_name",))
_REPLICA_PREFIX = PrivateName(f"{_SERVE}.common:REPLICA_ID_FULL_ID_STR_PREFIX", _FIND_UNPLACED)


def pending_actors() -> list[Mapping[str, Any]]:
    """The actors that Ray is still creating. `ray.util.state` would need the dashboard."""
    return list(_ACTORS.get()(actor_state_name="PENDING_CREATION").values())


def is_replica_without_process(actor: Mapping[str, Any], app_name: str, deployment: str) -> bool:
    prefix = f"{_REPLICA_PREFIX.get()}{app_name}#{deployment}#"
    return actor["Name"].startswith(prefix) and not actor["Pid"]


# Code versions, which decide whether Serve restarts a deployment's replicas.

_VERSION_DEPLOYMENTS = "restart only the deployments that change"
# Serve's controller calls this for each deployment of an application that it has just built.
MAKE_DEPLOYMENT_INFO = PrivateName(
    f"{_SERVE}.application_state:deploy_args_to_deployment_info",
    _VERSION_DEPLOYMENTS,
    ("app_name",),
)
_DEPLOYMENT_INFO = PrivateName(
    f"{_SERVE}.deployment_info:DeploymentInfo.__init__",
    _VERSION_DEPLOYMENTS,
    mentions=("version", "deployment_config", "replica_config"),
)
_REPLICA_CONFIG = PrivateName(
    f"{_SERVE}.config:ReplicaConfig.__init__", _VERSION_DEPLOYMENTS, mentions=("ray_actor_options",)
)


def actor_options_of(deployment_info: Any) -> dict[str, Any]:
    """Not a copy: a change to the options applies to the deployment."""
    options: dict[str, Any] = deployment_info.replica_config.ray_actor_options
    return options


def set_code_version(deployment_info: Any, code_version: str) -> None:
    deployment_info.version = deployment_info.deployment_config.version = code_version


# HAProxy and the actor that manages it on each node.

SUPERVISE_HAPROXY = "supervise HAProxy"
_HAPROXY = f"{_SERVE}.haproxy"
HAPROXY_TEMPLATE = PrivateName(f"{_HAPROXY}:HAPROXY_CONFIG_TEMPLATE", SUPERVISE_HAPROXY)
HAPROXY_CONFIG = PrivateName(
    f"{_HAPROXY}:HAProxyConfig", SUPERVISE_HAPROXY, ("timeout_http_request_s",)
)
HAPROXY_MANAGER_ACTOR = PrivateName(f"{_HAPROXY}:HAProxyManager", SUPERVISE_HAPROXY)
HAPROXY_MANAGER_CLASS = PrivateName(
    f"{HAPROXY_MANAGER_ACTOR.path}.__ray_actor_class__", SUPERVISE_HAPROXY
)
INIT_PROXY_STATE_MANAGER = PrivateName(
    f"{_SERVE}.proxy_state:ProxyStateManager.__init__", SUPERVISE_HAPROXY, ("proxy_actor_class",)
)
_MANAGER_HEALTH = PrivateName(f"{HAPROXY_MANAGER_CLASS.path}.check_health", SUPERVISE_HAPROXY)
_MANAGER_SHUTDOWN = PrivateName(f"{HAPROXY_MANAGER_CLASS.path}.shutdown", SUPERVISE_HAPROXY)
_MANAGER_STATE = PrivateName(
    f"{HAPROXY_MANAGER_CLASS.path}.__init__",
    SUPERVISE_HAPROXY,
    mentions=("_haproxy", "_reload_lock", "event_loop"),
)
_HAPROXY_START = PrivateName(f"{_HAPROXY}:HAProxyApi.start", SUPERVISE_HAPROXY)
_HAPROXY_RELOAD = PrivateName(f"{_HAPROXY}:HAProxyApi.reload", SUPERVISE_HAPROXY)
_HAPROXY_STATE = PrivateName(
    f"{_HAPROXY}:HAProxyApi.__init__",
    SUPERVISE_HAPROXY,
    mentions=("_proc", "_old_procs", "config_file_path", "cfg", "backend_configs"),
)
_HAPROXY_HOST = PrivateName(f"{HAPROXY_CONFIG.path}.frontend_host", SUPERVISE_HAPROXY)
_HAPROXY_BACKEND = PrivateName(
    f"{_HAPROXY}:BackendConfig", SUPERVISE_HAPROXY, ("servers", "app_name")
)


class ManagedHAProxy:
    """The HAProxy that one of Serve's managers runs."""

    def __init__(self, manager: Any) -> None:
        self._api = manager._haproxy
        self.config_path: str = self._api.config_file_path
        self.event_loop: asyncio.AbstractEventLoop = manager.event_loop
        # Serve holds this lock while it reloads HAProxy.
        self.reload_lock: asyncio.Lock = manager._reload_lock

    @property
    def process(self) -> asyncio.subprocess.Process | None:
        process: asyncio.subprocess.Process | None = self._api._proc
        return process

    @property
    def old_processes(self) -> list[asyncio.subprocess.Process]:
        """The processes from before a reload, which are still finishing their streams."""
        return list(self._api._old_procs)

    @property
    def host(self) -> str:
        """Where HAProxy listens for clients. It is empty for every interface."""
        return str(self._api.cfg.frontend_host).removeprefix("*")

    @property
    def servers(self) -> dict[str, str]:
        """The application of each replica that Serve routes to, by its name in HAProxy."""
        backends = self._api.backend_configs.values()
        return {server.name: each.app_name for each in backends for server in each.servers}

    def before_each_reload(self, prepare: Callable[[], Awaitable[object]]) -> None:
        reload = self._api.reload

        async def prepare_and_reload() -> None:
            await prepare()
            await reload()

        self._api.reload = prepare_and_reload

    async def start(self) -> None:
        await self._api.start()

    async def reload(self) -> None:
        """Raises RuntimeError if it fails. Open requests finish in the old process."""
        if self.process is None:
            raise RuntimeError("HAProxy has not started yet")
        await self._api.reload()


# The servers that Serve has no setting to bind to loopback.

KEEP_ON_LOOPBACK = "keep its ports on loopback"
HAPROXY_TEMPLATE_WITH_BINDS = PrivateName(HAPROXY_TEMPLATE.path, KEEP_ON_LOOPBACK)
# Ray 2.55 has no such server.
START_HAPROXY_METRICS_SERVER = PrivateName(
    f"{_HAPROXY}:start_metrics_wsgi_server", KEEP_ON_LOOPBACK, ("addr",)
)
START_REPLICA_HTTP_SERVER = PrivateName(
    f"{_SERVE}.replica:start_asgi_http_server", KEEP_ON_LOOPBACK, ("http_options",)
)
START_PROXY_HTTP_SERVER = PrivateName(
    f"{_SERVE}.proxy:start_asgi_http_server", KEEP_ON_LOOPBACK, ("http_options",)
)
