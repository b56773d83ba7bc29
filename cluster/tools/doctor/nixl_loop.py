"""Copies KV blocks between two processes over NIXL, in host and in GPU memory, and times it."""

import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal

from cluster.hardware import Gpu
from cluster.tools.doctor.loop_peer import ANSWER_PREFIX
from kvtransfer.errors import TransferError
from kvtransfer.meter import SLOW_GPU_GB_PER_S, SLOW_HOST_GB_PER_S
from kvtransfer.settings import Backend, TransferSettings
from worker.engines.finding import Finding

_TOPIC = "NIXL loop"
_GPU_TOPIC = "NIXL GPU loop"
_TIMEOUT_S = 60
_FAILURE_REMEDIES = {
    "UCX": "reinstall nixl and unset any UCX_TLS; or set the slower transfer.transport: grpc",
    "LIBFABRIC": "install AWS's EFA software on a machine that has EFA, or remove transfer.backend",
}


def check_nixl_loops(
    transfer: TransferSettings, gpus: Sequence[Gpu], *, used: bool
) -> Iterator[Finding]:
    """`used` is False if every pool's engine transfers KV itself, without NIXL's Python package."""
    if not used and find_spec("nixl") is None:
        yield Finding("ok", _TOPIC, "skipped: no pool needs NIXL's Python package")
        return
    try:
        gb_per_s = _measure_gb_per_s("host", transfer.backend, [{"UCX_NET_DEVICES": "lo"}] * 2)
    except TransferError as error:
        level: Literal["fail", "warn"] = "fail" if used and transfer.nixl_required_by else "warn"
        yield Finding(level, _TOPIC, f"it failed: {error}", _FAILURE_REMEDIES[transfer.backend])
        return
    yield _judge_host_speed(gb_per_s)
    if gpus:
        yield _check_gpu_loop(transfer.backend, gpus)


def _judge_host_speed(gb_per_s: float) -> Finding:
    detail = f"{gb_per_s:.2f} GB/s between two processes, in host memory"
    if gb_per_s >= SLOW_HOST_GB_PER_S:
        return Finding("ok", _TOPIC, detail)
    remedy = "unset any UCX_TLS, and run this again on an idle machine; or set router.split: never"
    return Finding("warn", _TOPIC, f"only {detail}", remedy)


def _check_gpu_loop(backend: Backend, gpus: Sequence[Gpu]) -> Finding:
    emptiest = [gpu.index for gpu in sorted(gpus, key=lambda gpu: -gpu.free_bytes)[:2]]
    holder, reader = emptiest[0], emptiest[-1]
    # Each process sees only its own GPU, as a worker does. The numbers are nvidia-smi's.
    common = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "UCX_NET_DEVICES": os.environ.get("UCX_NET_DEVICES", "lo"),
    }
    variables = [common | {"CUDA_VISIBLE_DEVICES": str(index)} for index in (holder, reader)]
    where = f"on GPU {holder}" if holder == reader else f"from GPU {holder} to GPU {reader}"
    try:
        gb_per_s = _measure_gb_per_s("gpu", backend, variables)
    except TransferError as error:
        remedy = "check that torch is a CUDA build and that the GPUs have 2 GiB free"
        return Finding("warn", _GPU_TOPIC, f"the copy {where} failed: {error}", remedy)
    detail = f"{gb_per_s:.2f} GB/s between two processes, {where}"
    if gb_per_s >= SLOW_GPU_GB_PER_S:
        return Finding("ok", _GPU_TOPIC, detail)
    return Finding(
        "warn",
        _GPU_TOPIC,
        f"only {detail}. Below {SLOW_GPU_GB_PER_S:g} GB/s, the copy has most likely fallen back "
        "to TCP through host memory",
        "unset any UCX_TLS, and check with `nvidia-smi topo -p2p r` that the GPUs can read each "
        "other. With UCX_PROTO_INFO=y, a worker logs the path that UCX chose",
    )


def _measure_gb_per_s(place: str, backend: Backend, variables: Sequence[dict[str, str]]) -> float:
    """`variables` are added to the environments of the holder and of the reader."""
    secret = secrets.token_hex(16)
    with (
        _peer(["hold", place, backend], variables[0], secret) as tickets,
        _peer(["read", place, backend], variables[1], f"{secret} {tickets}") as speed,
    ):
        return float(speed)


@contextmanager
def _peer(arguments: Sequence[str], variables: dict[str, str], line: str) -> Iterator[str]:
    """Its answer. Both ends are processes of their own, as a broken UCX crashes its process."""
    with subprocess.Popen(
        [sys.executable, "-m", "cluster.tools.doctor.loop_peer", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | variables,
    ) as process:
        watchdog = threading.Timer(_TIMEOUT_S, process.kill)
        watchdog.start()
        try:
            yield _ask(process, line)
        finally:
            watchdog.cancel()
            process.kill()


def _ask(process: "subprocess.Popen[str]", line: str) -> str:
    assert process.stdin is not None
    assert process.stdout is not None
    print(line, file=process.stdin, flush=True)
    last_words = ""
    for output in process.stdout:
        if output.startswith(ANSWER_PREFIX):
            return output.removeprefix(ANSWER_PREFIX).strip()
        last_words = output.strip() or last_words
    raise TransferError(last_words or f"a process ended with status {process.wait()}")
