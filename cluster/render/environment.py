"""What every Ray node of a cluster is started with, and where the cluster listens."""

from msgspec.structs import replace

from cluster.autoscaling.budget import worker_gpus
from cluster.config.schema import Config
from cluster.ray.serve_environment import serve_environment
from protocol.errors import SetupError
from router.settings import RouterSettings
from router.tenants.keys import key_digests

HUB_TOKEN = "HF_TOKEN"
CLUSTER_SECRET = "BATON_CLUSTER_SECRET"
TRACE_HEADERS = "OTEL_EXPORTER_OTLP_HEADERS"
_OTHER_SECRETS = ("RAY_AUTH_TOKEN", "HUGGING_FACE_HUB_TOKEN", "REDIS_PASSWORD")
GCS_PORT = 6379
# Nothing of ours goes through Ray's object store, which would take 30% of memory.
OBJECT_STORE_BYTES = 256 << 20


def node_environment(config: Config) -> dict[str, str]:
    """Holds no secret, as it is written into the rendered file."""
    for name in (HUB_TOKEN, CLUSTER_SECRET, TRACE_HEADERS, *_OTHER_SECRETS, *key_variables(config)):
        if name in config.deploy.env:
            raise SetupError(
                f"deploy.env.{name} is a secret, and would be written into the file: "
                "put it in deploy.secrets_file, or in the Kubernetes Secret"
            )
    has_gpus = any(worker_gpus(config, pool) for pool in config.all_pools().values())
    return {
        **serve_environment(config.deploy.open_files_limit),
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray still posts one report to say that reports are off, unless this is no URL.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # Replicas have environments of their own, so spare workers would never be used.
        "RAY_enable_worker_prestart": "0",
        # Otherwise UCX copies through the host between GPUs that have no NVLink. With no GPU, it
        # warns that it does not know the name.
        **({"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"} if has_gpus else {}),
        **config.deploy.env,
    }


def key_variables(config: Config) -> list[str]:
    """The variables that hold the tenants' keys.

    A key given in place of a name is refused without being printed.
    """
    names = [tenant.api_key_env for tenant in config.tenants if tenant.api_key_env is not None]
    key_digests(config.tenants, {name: f"key{n}" for n, name in enumerate(names)})
    return names


def on_every_interface(config: Config) -> Config:
    """Each node's HAProxy calls the routers on the others, so no one address would do."""
    host = config.router.host
    if host == RouterSettings().host:
        return replace(config, router=replace(config.router, host="0.0.0.0"))
    if host not in ("0.0.0.0", "::"):
        raise SetupError(f"router.host is {host}, which not every node can listen on: leave it out")
    return config
