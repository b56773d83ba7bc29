"""Finds what would keep a cluster from starting, before Ray takes its time over it."""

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
from cluster.config.pool_checks import engine_fault
from cluster.hardware import Gpu
from protocol.errors import SetupError
from router.tenants.directory import Directory
from router.text.codec import Codec
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.sizing import Footprint, check_fit
from worker.engines.draft_files import draft_spec
from worker.engines.sim.words import word_tokens
from worker.engines.trtllm.preflight import check_pools
from worker.server import WorkerSpec

_GIB = 1 << 30
# Ray's own processes, Serve's controller and a router.
_RAY_BYTES = 3 * _GIB // 2


def check_blueprint(blueprint: Blueprint) -> None:
    """What is wrong on any machine."""
    Directory(blueprint.router.tenants, os.environ, time.monotonic)
    folder = blueprint.router.model.folder()
    for spec in blueprint.pools:
        engine = spec.engine
        with _naming(spec):
            if fault := engine_fault(engine.name, engine.quantization, engine.pool):
                raise SetupError(fault)
            draft_spec(engine)
        if engine.name == "builtin":
            model = Architecture.read(folder)
            with _naming(spec):
                Footprint.of(engine, model)
        elif engine.name == "sim":
            word_tokens(folder)
    if pools := {s.pool_name: s.engine for s in blueprint.pools if s.engine.name == "trtllm"}:
        check_pools(pools)
    Codec(folder)


def check_socat() -> None:
    """Without it, Ray 2.55 says only that HAProxy did not start. Later ones do not use it."""
    ray_version = metadata.version("ray")
    if ray_version.startswith("2.55.") and shutil.which("socat") is None:
        raise SetupError(
            f"Ray {ray_version} needs socat, which is not on the PATH: "
            "install it (apt install socat), or use Ray 2.56 or later"
        )


def check_gpus(blueprint: Blueprint, gpus: Sequence[Gpu]) -> None:
    """Packs the workers onto the GPUs, as one that fits nowhere would wait for ever."""
    shares = [s.engine.gpus for s in blueprint.pools for _ in range(s.engine.pool.min_replicas)]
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


def check_memory(blueprint: Blueprint, gpus: Sequence[Gpu], host_bytes: int) -> None:
    needed_bytes = _RAY_BYTES
    for spec in blueprint.pools:
        engine = spec.engine
        if engine.name != "builtin":
            continue
        needed_bytes += engine.pool.min_replicas * engine.pool.host_kv_bytes
        with _naming(spec):
            if engine.gpus:
                check_fit(engine, int(min(gpu.free_bytes for gpu in gpus) * engine.gpus))
            else:
                needed_bytes += engine.pool.min_replicas * check_fit(engine, host_bytes)
    if needed_bytes > host_bytes:
        raise SetupError(
            f"Ray and the workers need {needed_bytes / _GIB:.1f} GiB of memory and "
            f"{host_bytes / _GIB:.1f} GiB is available: use fewer workers, a smaller model "
            "or a lower kv_cache_tokens or host_kv_cache_gib"
        )


def check_port(host: str, port: int) -> None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} on {host} is taken; choose another with --port"
            ) from None
        raise SetupError(f"cannot listen on {host}, port {port}: {error}") from None


@contextmanager
def _naming(spec: WorkerSpec) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"pools.{spec.pool_name}: {error}") from None
