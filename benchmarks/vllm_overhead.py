"""One FP8 `vllm` worker behind Baton's router, against `vllm serve` with the same settings.

Both run the Llama-3.1-8B shape with random weights. They are loaded on one card together, with
equal KV caches, and take turns under the same load while the other is idle.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from statistics import median

from benchmarks.figures import argument_parser, save
from benchmarks.h100.closed_loop import Load, run_load
from benchmarks.llama_8b import BLOCK_TOKENS, write_model
from cluster.hardware import local_gpus
from tests.support.cluster import free_port, run_cluster
from tests.support.waiting import wait_until

CONTEXT_TOKENS = 16_384
KV_TOKENS = 320_000
KV_BYTES_PER_TOKEN = 65_536
STEP_TOKENS = 8192
MAX_SEQUENCES = 512
# With how many turns each server has.
LOADS = [(Load(128, 128, 512), 3), (Load(1000, 1000, 192), 1)]
_START_S = 600
_SETTLE_S = 1


@contextmanager
def vllm_serve(model: Path) -> Iterator[str]:
    """Yields its URL at once, before it is ready."""
    port = free_port()
    options = (
        f"--host 127.0.0.1 --port {port} --load-format dummy --quantization fp8 "
        f"--kv-cache-dtype fp8 --max-model-len {CONTEXT_TOKENS} --block-size {BLOCK_TOKENS} "
        f"--max-num-seqs {MAX_SEQUENCES} --max-num-batched-tokens {STEP_TOKENS} "
        f"--kv-cache-memory-bytes {KV_TOKENS * KV_BYTES_PER_TOKEN} --gpu-memory-utilization 0.01 "
        # With one HTTP process, that process could be what is measured.
        "--api-server-count 3 --disable-uvicorn-access-log"
    )
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    private = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    with subprocess.Popen([*command, *options.split()], env=os.environ | private) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


def compare(urls: dict[str, str]) -> dict:
    figures = {}
    for load, turns in LOADS:
        rates: dict[str, list[int]] = {name: [] for name in urls}
        for _ in range(turns):
            for name, url in urls.items():
                run = asyncio.run(run_load(url, load))
                print(name, load, run, flush=True)
                rates[name].append(run["tokens_per_s"])
                time.sleep(_SETTLE_S)
        ratio = round(median(rates["baton"]) / median(rates["vllm_serve"]), 3)
        key = f"{load.prompt_tokens}_{load.max_tokens}"
        figures[key] = {"streams": load.streams, **rates, "ratio": ratio}
    return figures


def main() -> None:
    output = argument_parser("vllm_overhead", __doc__).parse_args().output
    with tempfile.TemporaryDirectory() as name:
        model = write_model(Path(name) / "model")
        tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (model / "tokenizer_config.json").write_text(json.dumps(tokenizer))
        pool = {
            "role": "decode",
            "kv_dtype": "fp8",
            "kv_cache_tokens": KV_TOKENS,
            "step_tokens": STEP_TOKENS,
            "max_sequences": MAX_SEQUENCES,
        }
        config = {
            "model": str(model),
            "engine": "vllm",
            "weights": "random",
            "quantization": "fp8",
            "max_context_tokens": CONTEXT_TOKENS,
            "router": {"max_wait_s": 600},
            "pools": {"decode": pool},
        }
        with vllm_serve(model) as url, run_cluster(Path(name), config) as cluster:
            wait_until(lambda: is_healthy(url), _START_S)
            figures = compare({"baton": cluster.url, "vllm_serve": url})
    save({"gpu": local_gpus()[0].name, "vllm": metadata.version("vllm")} | figures, output)


if __name__ == "__main__":
    main()
