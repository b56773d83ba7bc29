"""Starts Baton or `vllm serve` on one FP8 checkpoint, with the same limits. Each yields its URL."""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.llama_8b import BLOCK_TOKENS
from tests.support.cluster import free_port, run_cluster
from tests.support.waiting import wait_until

CONTEXT_TOKENS = 16_384
STEP_TOKENS = 8192
MAX_SEQUENCES = 512
# By default, vLLM has no CUDA graph for a step of over 512 tokens, which is most steps under load.
_GRAPH_TOKENS = [1, 2, 4, 8, 16, 24, 32, 64, 96, *range(128, 513, 64), *range(640, 2049, 128)]
_VLLM_GRAPHS = {"cudagraph_capture_sizes": _GRAPH_TOKENS}
# Written by `vllm_moe_tuning`.
VLLM_MOE_CONFIGS = Path(__file__).parents[1] / "results" / "vllm_moe"
_START_S = 600


@contextmanager
def baton_serve(model: Path, engine: str) -> Iterator[str]:
    pool = {
        "role": "decode",
        "kv_dtype": "fp8",
        "step_tokens": STEP_TOKENS,
        "max_sequences": MAX_SEQUENCES,
    }
    if engine == "vllm":
        pool["engine_args"] = {"compilation_config": _VLLM_GRAPHS}
    config = {
        "model": str(model),
        "engine": engine,
        "max_context_tokens": CONTEXT_TOKENS,
        "router": {"max_wait_s": 600},
        "pools": {"decode": pool},
    }
    with tempfile.TemporaryDirectory() as folder, run_cluster(Path(folder), config) as cluster:
        yield cluster.url


@contextmanager
def vllm_serve(model: Path, *more_options: str) -> Iterator[str]:
    port = free_port()
    options = (
        f"--host 127.0.0.1 --port {port} --kv-cache-dtype fp8 --block-size {BLOCK_TOKENS} "
        f"--max-model-len {CONTEXT_TOKENS} --max-num-seqs {MAX_SEQUENCES} "
        f"--max-num-batched-tokens {STEP_TOKENS} --structured-outputs-config.backend guidance "
        # With one HTTP process, that process could be what is measured.
        "--api-server-count 3 --disable-uvicorn-access-log"
    )
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += [*options.split(), "--compilation-config", json.dumps(_VLLM_GRAPHS), *more_options]
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_TUNED_CONFIG_FOLDER": str(VLLM_MOE_CONFIGS),
    }
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=os.environ | settings, stdout=sys.stderr) as server:
        try:
            wait_until(lambda: _is_healthy(server, url), _START_S)
            yield url
        finally:
            server.terminate()


def _is_healthy(server: subprocess.Popen, url: str) -> bool:
    if server.poll() is not None:
        raise RuntimeError(f"vllm serve exited with status {server.returncode}")
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
