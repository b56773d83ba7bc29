"""One layer's attention over FP8 KV in each of some tilings: python -m benchmarks.h100.tiling"""

import dataclasses
import random

import torch

from benchmarks.h100.timing import graph_ms, noise
from benchmarks.llama_8b import BLOCK_TOKENS, engine_spec
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.attention import attend
from worker.engines.builtin.cuda.step import Step
from worker.engines.builtin.cuda.tiling import Tiling
from worker.engines.builtin.linear import FP8
from worker.engines.paged.runner import Chunk

# Prefill's numbers have no bearing on decode's, so each row tries one of each.
CANDIDATES = [
    Tiling(128, 128, 8, 5, 32, 1, 5, 8, True),
    Tiling(128, 128, 8, 3, 32, 1, 3, 8, True),
    Tiling(128, 128, 8, 3, 32, 1, 7, 8, False),
    Tiling(128, 64, 8, 5, 32, 2, 5, 6, True),
    Tiling(64, 64, 4, 3, 32, 4, 5, 4, True),
    Tiling(64, 64, 4, 5, 16, 1, 7, 12, True),
    Tiling(64, 128, 4, 2, 64, 2, 5, 4, True),
    Tiling(128, 32, 4, 3, 128, 4, 3, 2, True),
]
# Sequences, their tokens, and how many of those are new.
SHAPES = {
    "decode": (512, 1500, 1),
    "small_decode": (16, 1500, 1),
    "prefill": (4, 2048, 2048),
    "prefill_after_prefix": (1, 8192, 2048),
}
_LAUNCHES = 8


def attention_us(tiling: Tiling, sequences: int, tokens: int, new_tokens: int) -> float:
    with engine_spec(sequences) as spec:
        model = Architecture.read(spec.model.folder())
    blocks = sequences * -(-tokens // BLOCK_TOKENS)
    kv = noise(blocks, 2, model.kv_heads, BLOCK_TOKENS, model.head_dim).to(FP8)
    free = random.sample(range(blocks), blocks)
    chunks = [
        Chunk([0] * new_tokens, tokens - new_tokens, free[each::sequences], None)
        for each in range(sequences)
    ]
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    packer = tiling.packer(model, BLOCK_TOKENS, multiprocessors)
    packed, layout = packer.pack(chunks)
    step, qkv = Step.view(packed.cuda(), layout), noise(layout.rows, model.qkv_size).half()
    out = noise(layout.rows, model.heads * model.head_dim)

    def launch() -> None:
        for _ in range(_LAUNCHES):
            attend(qkv, kv, out, (1.0, 1.0), None, step, tiling, packer)

    return round(1e3 * graph_ms(launch, repeats=5) / _LAUNCHES, 1)


if __name__ == "__main__":
    for candidate in CANDIDATES:
        times_us = {name: attention_us(candidate, *shape) for name, shape in SHAPES.items()}
        print(dataclasses.astuple(candidate), times_us)
