"""Measures what the tolerances rest on: `python -m tests.cluster.verify.calibrate [CASE...]`.

SmolLM2 on a split stack, at several precisions and with several faults, against transformers.
"""

import asyncio
import json
import shutil
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch

from cluster.verify.builtin_prompts import builtin_prompts
from cluster.verify.replay import ReplaySettings
from cluster.verify.verification import ReferenceSettings, Verification
from tests.cluster.verify.checkpoints import as_fp8, noise, save_altered
from tests.support.smollm import smollm_folder
from tests.support.stack import Stack
from tests.support.workers import worker_spec
from worker.engines.builtin.weights import Linear
from worker.settings import Batching


def as_int4(weight):
    groups = weight.reshape(-1, 64)
    scale = groups.abs().amax(1, keepdim=True) / 7
    return ((groups / scale).round() * scale).reshape(weight.shape)


def with_fp8_activations(vocab_size):
    """FP8 engines round the input of each product too, but for the output layer's."""

    def multiply(self, rows):
        rows = rows if len(self.weight) == vocab_size else as_fp8(rows, -1)
        return torch.nn.functional.linear(rows, self.weight, self.bias)

    return mock.patch.object(Linear, "__call__", multiply)


# The tolerance that it is held to, the engine's dtype, and what becomes of the weights.
CASES = {
    "float32": ("exact", "float32", None),
    "noise-0.1%": ("exact", "float32", noise(0.001)),
    "bfloat16": ("bf16", "bfloat16", None),
    "fp8": ("fp8", "bfloat16", as_fp8),
    "int4": ("fp8", "bfloat16", as_int4),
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
    with with_fp8_activations(config["vocab_size"]) if case == "fp8" else nullcontext():
        async with Stack(*specs, split="always") as stack:
            reference, replay = ReferenceSettings(str(source)), ReplaySettings(64, 8)
            verification = Verification(stack.url, None, reference, replay, tolerance)
            findings = asdict(await verification.run(builtin_prompts()))
    shown = ("passed", "failures", "reply_tokens", "prompt_tokens")
    print(case, json.dumps({key: findings[key] for key in shown}), flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(measure(each, Path(scratch)))
