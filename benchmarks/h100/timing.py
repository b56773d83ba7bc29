"""What the benchmarks of single steps share."""

import random
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.llama_8b import BLOCK_TOKENS
from protocol.worker_pb2 import Sampling
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk

SAMPLING = Sampling(temperature=1, seed=1)


def median_ms(work: Callable[[], object], repeats: int) -> float:
    times_ms = []
    for _ in range(3 + repeats):
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times_ms.append(1000 * (time.perf_counter() - began))
    return statistics.median(times_ms[-repeats:])


def graph_ms(work: Callable[[], object], repeats: int) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return median_ms(graph.replay, repeats)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def fill_with_noise(kv: torch.Tensor) -> None:
    """Zeros would draw less power, and so run faster, than real KV."""
    piece = noise(64, *kv.shape[1:])
    for blocks in kv.split(len(piece)):
        blocks.copy_(piece[: len(blocks)])


def make_chunks(runner: BuiltinRunner, sequences: int, tokens: int, new_tokens: int) -> list[Chunk]:
    """Each sequence's last `new_tokens`, in blocks scattered over the whole pool."""
    rng = random.Random(new_tokens)
    free = rng.sample(range(runner.memory.total_blocks), runner.memory.total_blocks)
    return [
        Chunk(
            tokens=rng.choices(range(runner.vocab_size), k=new_tokens),
            start=tokens - new_tokens,
            blocks=[free.pop() for _ in range(tokens // BLOCK_TOKENS + 1)],
            sampling=SAMPLING,
        )
        for _ in range(sequences)
    ]
