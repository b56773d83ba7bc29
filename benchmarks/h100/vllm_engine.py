"""Baton with its `vllm` engine beside `vllm serve`, which shows what Baton adds to vLLM's cost."""

import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.h100.servers import baton_serve, vllm_serve
from benchmarks.h100.vllm import DENSE_LOADS, run_loads, write_dense

LOADS = {name: DENSE_LOADS[name] for name in ("1000_300", "128_128", "1000_1000")}


def measure() -> dict:
    figures = {"vllm_version": metadata.version("vllm")}
    with tempfile.TemporaryDirectory() as folder:
        model = write_dense(Path(folder))
        with vllm_serve(model) as url:
            figures["vllm_serve"] = run_loads(url, LOADS)
        with baton_serve(model, "vllm") as url:
            figures["baton"] = run_loads(url, LOADS)
    return {"vllm_engine": figures}
