"""Finds what would keep a cluster from starting, before the slow start of Ray."""

import errno
import math
import os
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata

from cluster.config.blueprint import Blueprint
from cluster.config.pool_checks import check_engine_support
from cluster.config.schema import Config
from cluster.hardware import Gpu
from protocol.errors import SetupError
from router.generation.sampling_defaults import Recommended
from router.tenants.directory import Directory
from router.text.codec import Codec
from worker.engines.draft_files import draft_spec
from worker.engines.registry import AUTO, engine_definition
from worker.server import WorkerSpec
from worker.signatures import check_trusted_keys

_GIB = 1 << 30
# Ray's own processes, Serve's controller and a router.
_RAY_BYTES = 3 * _GIB // 2


def check_engines_installed(config: Config) -> None:
    """Only the engines that are named, since `auto` never chooses one that is missing."""
    for pool in config.deployed_pools().values():
        if (name := pool.engine or config.engine) != AUTO:
            engine_definition(name).check_installed()


def check_blueprint(blueprint: Blueprint) -> None:
    """Raises SetupError for what would fail on any machine."""
    check_tenants_and_pools(blueprint)
    for name, model in blueprint.by_model().items():
        with blueprint.naming(name):
            Codec.of(model.router.model, model.router.chat_template)
            Recommended.read(model.router)


def check_tenants_and_pools(blueprint: Blueprint) -> None:
    """The quick part of `check_blueprint`. The rest loads a tokeniser for each model."""
    Directory(blueprint.router.tenants, os.environ, time.monotonic)
    for name, model in blueprint.by_model().items():
        with blueprint.naming(name):
            _check_pools(model)


def _check_pools(blueprint: Blueprint) -> None:
    for spec in blueprint.pools:
        engine = spec.engine
        definition = engine_definition(engine.name)
        check_engine_support(spec.pool_name, engine.pool, definition, engine.quantization)
        with _naming(spec):
            draft_spec(engine)
    for definition, pools in blueprint.pools_by_engine():
        definition.check_pools(pools)
    check_trusted_keys(blueprint.pools[0].engine.trusted_keys)


def check_socat() -> None:
    """Without it, Ray 2.55 says only that HAProxy did not start. Later ones do not use it."""
    ray_version = metadata.version("ray")
    if ray_version.startswith("2.55.") and shutil.which("socat") is None:
        raise SetupError(
            f"Ray {ray_version} needs socat, which is not on the PATH: "
            "install it (apt install socat), or use Ray 2.56 or later"
        )


def check_gpus(blueprint: Blueprint, gpus: Sequence[Gpu]) -> None:
    _check_gpu_count(blueprint, gpus)
    # Ray chooses a worker's GPU. On a machine with several kinds, the worker checks the one it got.
    newest = max(filter(None, (gpu.compute_capability for gpu in gpus)), default=None)
    for spec in blueprint.pools:
        if spec.engine.gpus and newest:
            with _naming(spec):
                engine_definition(spec.engine.name).check_gpu(spec.engine, newest)


def _check_gpu_count(blueprint: Blueprint, gpus: Sequence[Gpu]) -> None:
    """Packs the workers onto the GPUs, because one that fits nowhere would wait for ever."""
    shares = [s.engine.gpus for s in blueprint.pools for _ in range(s.engine.pool.min_replicas)]
    if (largest := max(spec.engine.gpus for spec in blueprint.pools)) and not shares:
        # Every model starts asleep, and needs room for a worker when it wakes.
        shares = [largest]
    needed = sum(math.ceil(share) for share in shares if share >= 1)
    room: list[float] = []
    for share in sorted((each for each in shares if 0 < each < 1), reverse=True):
        room.sort()
        if not room or room[-1] < share - 1e-9:
            room.append(1)
        room[-1] -= share
    if needed + len(room) > len(gpus):
        raise SetupError(
            f"the pools need {needed + len(room)} GPU(s) and this machine has {len(gpus)}: "
            "lower min_replicas or gpus_per_worker (a fraction shares a GPU, 0 uses the CPU)"
        )


def check_memory(blueprint: Blueprint, gpus: Sequence[Gpu], host_bytes: int) -> list[str]:
    """Returns the pools that were checked. Some engines cannot tell their needs in advance."""
    needed_bytes = _RAY_BYTES
    free_gpu_bytes = min((gpu.free_bytes for gpu in gpus), default=0)
    model_of = {pool: each.served_name for each in blueprint.routing.models for pool in each.pools}
    checked = []
    for spec in blueprint.pools:
        engine = spec.engine
        device_bytes = int(free_gpu_bytes * engine.gpus) if engine.gpus else host_bytes
        with blueprint.naming(model_of[spec.pool_name]), _naming(spec):
            worker_bytes = engine_definition(engine.name).least_memory_bytes(engine, device_bytes)
        if worker_bytes is not None:
            checked.append(spec.pool_name)
            worker_host_bytes = engine.pool.host_kv_bytes + (0 if engine.gpus else worker_bytes)
            needed_bytes += engine.pool.min_replicas * worker_host_bytes
    if needed_bytes > host_bytes:
        raise SetupError(
            f"Ray and the workers need {needed_bytes / _GIB:.1f} GiB of memory and "
            f"{host_bytes / _GIB:.1f} GiB is available: use fewer workers, a smaller model "
            "or a lower kv_cache_tokens or host_kv_cache_gib"
        )
    return checked


def check_port(host: str, port: int, setting: str = "--port") -> None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} on {host} is taken; choose another with {setting}"
            ) from None
        raise SetupError(f"cannot listen on {host}, port {port}: {error}") from None


@contextmanager
def _naming(spec: WorkerSpec) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"pools.{spec.pool_name}: {error}") from None
