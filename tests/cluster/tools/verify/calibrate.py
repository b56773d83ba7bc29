"""Measures what the tolerances rest on: `python -m tests.cluster.tools.verify.calibrate [CASE...]`.

SmolLM2 on a split stack, at several precisions and with several faults, against transformers.
"""

import asyncio
import json
import shutil
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import asdict
from functools import cache
from pathlib import Path
from unittest import mock

from cluster.tools.verify.builtin_prompts import builtin_prompts
from cluster.tools.verify.replay import ReplaySettings
from cluster.tools.verify.verification import ReferenceSettings, Verification
from tests.cluster.tools.verify.checkpoints import as_fp8, save_altered
from tests.support.smollm import smollm_folder
from tests.support.stack import Stack
from tests.support.workers import worker_spec
from worker.engines.builtin.weights import Linear
from worker.settings import Batching


def as_int4(weight):
    groups = weight.reshape(-1, 64)
    scale = groups.abs().amax(1, keepdim=True) / 7
    return ((groups / scale).round() * scale).reshape(weight.shape)


def products_as_on_a_gpu(fp8_inputs, vocab_size):
    """Summed in float32 and then rounded, which a CPU without bfloat16 also does much sooner."""
    widened = cache(lambda weight: weight.float())

    def multiply(self, rows):
        # FP8 engines leave the output layer as it is.
        is_rounded = fp8_inputs and len(self.weight) != vocab_size
        inputs = as_fp8(rows, -1) if is_rounded else rows
        return (inputs.float() @ widened(self.weight).T).to(rows.dtype)

    return mock.patch.object(Linear, "__call__", multiply)


# The tolerance that it is held to, the engine's dtype, and what becomes of the weights.
CASES = {
    "float32": ("exact", "float32", None),
    "bfloat16": ("bf16", "bfloat16", None),
    "fp8": ("fp8", "bfloat16", as_fp8),
    "int4": ("fp8", "float32", as_int4),
    "wrong-rope": ("fp8", "float32", None),
}


async def measure(case, folder):
    tolerance, dtype, alter = CASES[case]
    source = smollm_folder(weights=True)
    if alter:
        save_altered(source, folder, alter)
    else:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if case == "wrong-rope":
        (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 10_000}))
    options = {"dtype": dtype, "batching": Batching(step_tokens=512, max_sequences=32)}
    specs = [worker_spec(folder, role, "builtin", **options) for role in ("prefill", "decode")]
    products = products_as_on_a_gpu(case == "fp8", config["vocab_size"])
    with products if dtype == "bfloat16" else nullcontext():
        async with Stack(*specs, split="always") as stack:
            reference, replay = ReferenceSettings(str(source)), ReplaySettings(64, 24)
            verification = Verification(stack.url, None, reference, replay, tolerance)
            findings = asdict(await verification.run(builtin_prompts()))
    shown = ("passed", "failures", "reply_tokens", "prompt_tokens")
    print(case, json.dumps({key: findings[key] for key in shown}), flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(measure(each, Path(scratch)))
