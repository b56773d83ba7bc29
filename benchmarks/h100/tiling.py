"""One layer's attention over FP8 KV: python -m benchmarks.h100.tiling

It prints microseconds in each of some tilings, and then with and without shared-prefix groups.
"""

import dataclasses

import torch

from benchmarks.h100.timing import graph_ms, noise, scattered_chunks
from benchmarks.llama_8b import BLOCK_TOKENS, engine_spec
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.attention import attend
from worker.engines.builtin.cuda.step import Step
from worker.engines.builtin.cuda.tiling import Tiling
from worker.engines.builtin.linear import FP8
from worker.engines.paged.runner import Chunk
from worker.engines.paged.shared_prefixes import PrefixSharing

# The three kernels' numbers have no bearing on each other, so each row tries one of each.
CANDIDATES = [
    Tiling(128, 64, 8, 2, 32, 1, 5, 8, True, 128, 128, 8, 5, 1, prefill_registers=128),
    Tiling(128, 128, 8, 5, 32, 1, 5, 8, True, 128, 128, 8, 5, 1),
    Tiling(128, 128, 8, 3, 32, 1, 3, 8, True, 128, 128, 8, 3, 1),
    Tiling(128, 128, 8, 3, 32, 1, 7, 8, False, 128, 64, 8, 5, 1),
    Tiling(128, 64, 8, 5, 32, 2, 5, 6, True, 256, 64, 8, 5, 1),
    Tiling(64, 64, 4, 3, 32, 4, 5, 4, True, 64, 64, 4, 5, 2),
    Tiling(64, 64, 4, 5, 16, 1, 7, 12, True, 64, 128, 4, 3, 2),
    Tiling(64, 128, 4, 2, 64, 2, 5, 4, True, 128, 64, 4, 3, 2),
    Tiling(128, 32, 4, 3, 128, 4, 3, 2, True, 64, 32, 4, 5, 3),
]
# The arguments of `scattered_chunks`.
SHAPES = {
    "decode": ([(512, 1500, 1)],),
    "small_decode": ([(16, 1500, 1)],),
    "prefill": ([(4, 2048, 2048)],),
    "prefill_after_prefix": ([(1, 8192, 2048)],),
    "one_shared_prefix": ([(128, 300, 1)], 1, 8000),
    "eight_shared_prefixes": ([(128, 300, 1)], 8, 8000),
}
# Streams, prefixes and a prefix's tokens, on both sides of where a group begins to pay.
GROUPS = [(4, 1, 8192), (8, 1, 4096), (32, 1, 1024), (128, 1, 256), (128, 1, 512), (128, 32, 2048)]
_ALWAYS = PrefixSharing(BLOCK_TOKENS, cost_streams=1, least_tokens=1, least_saved_tokens=0)
_POOL_BLOCKS = 25_000
_LAUNCHES = 8


def attention_us(tiling: Tiling, chunks: list[Chunk], **packing: PrefixSharing | None) -> float:
    with engine_spec(len(chunks)) as spec:
        model = Architecture.read(spec.model.folder())
    kv = noise(_POOL_BLOCKS, 2, model.kv_heads, BLOCK_TOKENS, model.head_dim).to(FP8)
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    packer = dataclasses.replace(tiling.packer(model, BLOCK_TOKENS, multiprocessors), **packing)
    packed, layout = packer.pack(chunks)
    step, qkv = Step.view(packed.cuda(), layout), noise(layout.rows, model.qkv_size).half()
    out = noise(layout.rows, model.heads * model.head_dim)

    def launch() -> None:
        for _ in range(_LAUNCHES):
            attend(qkv, kv, out, (1.0, 1.0), None, step, tiling, packer)

    return round(1e3 * graph_ms(launch, repeats=5) / _LAUNCHES, 1)


def main() -> None:
    steps = {name: scattered_chunks(_POOL_BLOCKS, *shape) for name, shape in SHAPES.items()}
    for candidate in CANDIDATES:
        times_us = {name: attention_us(candidate, chunks) for name, chunks in steps.items()}
        print(dataclasses.astuple(candidate), times_us)
    for streams, prefixes, tokens in GROUPS:
        chunks = scattered_chunks(_POOL_BLOCKS, [(streams, 300, 1)], prefixes, tokens)
        alone, grouped = (attention_us(CANDIDATES[0], chunks, sharing=s) for s in (None, _ALWAYS))
        print(f"{streams} streams, {prefixes} x {tokens} tokens: {alone} alone, {grouped} grouped")


if __name__ == "__main__":
    main()
