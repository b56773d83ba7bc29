"""Baton's router and Dynamo's front end, each before two workers that only pretend to compute."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support.cluster import free_port, run_cluster
from tests.support.waiting import wait_until

MODEL = "smol"
_BLOCK_TOKENS = 32
_KV_TOKENS = 1 << 20
_START_DEADLINE_S = 180
_DYNAMO_ENVIRONMENT = {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
    "DYN_EVENT_PLANE_HOST": "127.0.0.1",
    "DYN_SYSTEM_HOST": "127.0.0.1",
    "OTEL_EXPORT_ENABLED": "false",
    "DYN_LOG": "warn",
}


@dataclass
class FrontEnd:
    port: int
    pid: int
    # Of what stands between it and its clients.
    balancer_pids: list[int] = field(default_factory=list)
    # Leads to it without them.
    own_port: int | None = None
    is_dynamo: bool = False

    def tokens_from_cache(self) -> float:
        """Dynamo has a cache of tokenisation too, which ends only at special tokens."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/metrics") as response:
            found = re.search(rb"tokenizer_cache_cached_tokens_total{.*} (\S+)", response.read())
        return float(found[1]) if found else 0


def cpu_s(*pids: int) -> float:
    """Of all their threads. Linux's clock for a process counts nanoseconds, and /proc 10 ms."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


@contextmanager
def baton(model: Path, step_ms: float) -> Iterator[FrontEnd]:
    config = {
        "model": str(model),
        "served_name": MODEL,
        "engine": "sim",
        "block_tokens": _BLOCK_TOKENS,
        "sim": {"step_ms": step_ms, "prefill_tokens_per_s": 1e9},
        "pools": {"decode": {"min_replicas": 2, "kv_cache_tokens": _KV_TOKENS}},
    }
    with tempfile.TemporaryDirectory() as name, run_cluster(Path(name), config) as cluster:
        pid = cluster.get("/v1/cluster")["routers"][0]["pid"]
        haproxy = [each for each in cluster.processes() if each.name() == "haproxy"]
        # HAProxy keeps its connection from that request.
        reached = {c.raddr.port for each in haproxy for c in each.net_connections() if c.raddr}
        listening = {c.laddr.port for c in psutil.Process(pid).net_connections() if not c.raddr}
        (own_port,) = reached & listening
        yield FrontEnd(cluster.port, pid, [each.pid for each in haproxy], own_port)


@contextmanager
def dynamo(python: Path, model: Path, step_ms: float) -> Iterator[FrontEnd]:
    """Its workers listen on every interface, so this is for a network namespace of our own."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("w"))
        environment = os.environ | _DYNAMO_ENVIRONMENT | {"DYN_FILE_KV": str(folder / "kv")}
        environment.pop("PYTHONPATH", None)

        def start(module: str, *flags: object) -> subprocess.Popen[bytes]:
            command = [str(python), "-m", f"dynamo.{module}", *map(str, flags)]
            # Not in the client's session, as Baton is not: Linux shares the CPU out by session.
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        timing = {"type": "fixed", "prefill_ms": step_ms, "decode_ms": step_ms}
        engine = {
            "timing_model": timing,
            "block_size": _BLOCK_TOKENS,
            "num_gpu_blocks": _KV_TOKENS // _BLOCK_TOKENS,
        }
        (folder / "engine.json").write_text(json.dumps({"engine": engine}))
        port = free_port()
        front_end = start(
            "frontend", "--http-host", "127.0.0.1", "--http-port", port, "--router-mode", "kv"
        )
        workers = start(
            "mocker",
            *("--model-path", model, "--model-name", MODEL, "--num-workers", 2),
            *("--extra-engine-args", "engine.json"),
        )

        def is_ready() -> bool:
            assert front_end.poll() is workers.poll() is None, (folder / "log").read_text()
            with (
                suppress(OSError),
                urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models") as r,
            ):
                return bool(json.load(r)["data"])
            return False

        wait_until(is_ready, _START_DEADLINE_S)
        yield FrontEnd(port, front_end.pid, is_dynamo=True)


def dynamo_version(python: Path) -> str:
    program = "from importlib.metadata import version; print(version('ai-dynamo'))"
    return subprocess.check_output([python, "-c", program], text=True).strip()
