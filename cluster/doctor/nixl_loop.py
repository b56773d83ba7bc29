"""Copies KV blocks between two processes over NIXL, on loopback, and reports the speed."""

import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from cluster.doctor.finding import Finding
from cluster.doctor.loop_peer import ANSWER_PREFIX
from kvtransfer.errors import TransferError
from kvtransfer.meter import SLOW_HOST_GB_PER_S

_TOPIC = "NIXL loop"
_TIMEOUT_S = 60


def check_nixl_loop(*, required: bool, used: bool) -> Finding:
    """`used` is False if no pool moves KV with Baton's own NIXL, as TensorRT-LLM brings its own."""
    if not used and find_spec("nixl") is None:
        return Finding("ok", _TOPIC, "skipped: no pool needs NIXL's Python package")
    try:
        gb_per_s = _measure_gb_per_s()
    except TransferError as error:
        return Finding(
            "fail" if required else "warn",
            _TOPIC,
            f"it failed: {error}",
            "reinstall nixl and unset any UCX_TLS; or set the slower transfer.transport: grpc",
        )
    detail = f"{gb_per_s:.2f} GB/s between two processes, in host memory"
    if gb_per_s >= SLOW_HOST_GB_PER_S:
        return Finding("ok", _TOPIC, detail)
    remedy = "unset any UCX_TLS, and run this again on an idle machine; or set router.split: never"
    return Finding("warn", _TOPIC, f"only {detail}", remedy)


def _measure_gb_per_s() -> float:
    secret = secrets.token_hex(16)
    with _peer("hold", secret) as tickets, _peer("read", f"{secret} {tickets}") as speed:
        return float(speed)


@contextmanager
def _peer(side: str, line: str) -> Iterator[str]:
    """Its answer. Both ends are processes of their own, as a broken UCX crashes its process."""
    with subprocess.Popen(
        [sys.executable, "-m", "cluster.doctor.loop_peer", side],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"UCX_NET_DEVICES": "lo"},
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
