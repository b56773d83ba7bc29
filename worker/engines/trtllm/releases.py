"""Which releases are supported, and what a pool's release means for its KV transfers.

The start-up checks cannot import the library, so they go by its version. Where it is not installed,
as when a deployment is rendered, they assume the release in the default image.
"""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.engine_args import value_at
from worker.settings import PoolSettings

DEFAULT_RELEASE = Version("1.3.0rc29")
SUPPORTED_RELEASES = "1.2.1, and 1.3 from 1.3.0rc27 on"
# For each GPU, on a late release, if the pool sets no `host_kv_cache_gib`.
DEFAULT_HOST_TIER_GIB = 16
_FIRST_LATE_RELEASE = Version("1.3.0rc27")
_SUPPORTED = (SpecifierSet("~=1.2.1"), SpecifierSet(f">={_FIRST_LATE_RELEASE},<1.4"))


def installed_release() -> Version:
    try:
        return Version(metadata.version("tensorrt-llm"))
    except metadata.PackageNotFoundError:
        return DEFAULT_RELEASE


def is_supported(release: Version) -> bool:
    return any(each.contains(release, prereleases=True) for each in _SUPPORTED)


def is_late_release() -> bool:
    """These default to the Python transceiver and to the second KV cache manager."""
    return installed_release() >= _FIRST_LATE_RELEASE


def uses_cpp_transceiver(pool: PoolSettings) -> bool:
    runtime = value_at(pool.engine_args, "cache_transceiver_config.transceiver_runtime")
    return runtime == "CPP" if runtime else not is_late_release()


def attention_ranks(pool: PoolSettings) -> int:
    """How many KV caches a replica has. Data-parallel attention gives each of its ranks one."""
    return pool.tensor_parallel if pool.engine_args.get("enable_attention_dp") else 1


def transfer_obstacle(pool: PoolSettings, checkpoint: CheckpointInfo) -> str | None:
    """Why the pool's workers can neither send nor receive KV, if so."""
    if checkpoint.has_recurrent_state and not is_late_release():
        return f"TensorRT-LLM {installed_release()} does not transfer a model's recurrent state"
    degree = pool.tensor_parallel // attention_ranks(pool)
    if uses_cpp_transceiver(pool) and degree.bit_count() != 1:
        return f"tensor_parallel ({degree}) must be a power of two for the C++ cache transceiver"
    return None
