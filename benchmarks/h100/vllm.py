"""`builtin` beside `vllm serve`: one FP8 worker of each, in turn, on one card and checkpoint."""

import asyncio
import json
import tempfile
import time
from importlib import metadata
from pathlib import Path

from benchmarks import llama_8b, qwen3_moe
from benchmarks.checkpoint import write_checkpoint
from benchmarks.h100.closed_loop import Load, run_load
from benchmarks.h100.servers import baton_serve, vllm_serve
from benchmarks.option_loads import OPTION_FIELDS, SCHEMA_FIELDS, write_byte_tokenizer

# The loads that fill the worker have about as many streams as its KV cache holds.
DENSE_LOADS = {
    "1000_300": Load(1000, 300, 32),
    "one_stream": Load(1000, 200, 1),
    "500_300": Load(500, 300, 128),
    "500_300_schema": Load(500, 300, 128, options=SCHEMA_FIELDS),
    "500_300_options": Load(500, 300, 128, options=OPTION_FIELDS),
    "one_prefix": Load(200, 200, 128, shared_tokens=8000),
    "eight_prefixes": Load(200, 200, 128, shared_tokens=8000, prefixes=8),
    "128_128": Load(128, 128, 512),
    "1000_1000": Load(1000, 1000, 512),
    "2048_128": Load(2048, 128, 384),
    "5000_500": Load(5000, 500, 128),
}
MOE_LOADS = {
    "moe_1000_300": Load(1000, 300, 32),
    "moe_one_stream": Load(1000, 200, 1),
    "moe_1000_500": Load(1000, 500, 256),
}
# More than the largest load can use. With the size given, vLLM skips its memory profile.
_MOE_OPTIONS = ("--kv-cache-memory-bytes", str(19 << 30))
# For the streams that a load leaves open to be cancelled.
_SETTLE_S = 0.5


def write_dense(folder: Path) -> Path:
    write_byte_tokenizer(write_checkpoint(folder, llama_8b.CONFIG))
    return _name_end_token(folder, f"<|special_{llama_8b.CONFIG['eos_token_id']}|>")


def write_moe(folder: Path) -> Path:
    write_checkpoint(folder, qwen3_moe.CONFIG)
    return _name_end_token(folder, f"w{qwen3_moe.CONFIG['eos_token_id']}")


def _name_end_token(folder: Path, token: str) -> Path:
    """vLLM loads the tokeniser through transformers, which needs this file."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": token}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def run_loads(url: str, loads: dict[str, Load]) -> dict[str, dict]:
    figures = {}
    for name, load in loads.items():
        figures[name] = asyncio.run(run_load(url, load))
        print(name, figures[name], flush=True)
        time.sleep(_SETTLE_S)
    return figures


def measure() -> dict:
    builtin, theirs = {}, {}
    with tempfile.TemporaryDirectory() as name:
        dense, moe = write_dense(Path(name) / "dense"), write_moe(Path(name) / "moe")
        for model, loads in ((moe, MOE_LOADS), (dense, DENSE_LOADS)):
            with baton_serve(model, "builtin") as url:
                builtin |= run_loads(url, loads)
            with vllm_serve(model, *(_MOE_OPTIONS if model == moe else ())) as url:
                theirs |= run_loads(url, loads)
    servers = {"builtin": builtin, "vllm_serve": theirs}
    return {"beside_vllm": {"vllm_version": metadata.version("vllm")} | servers}
