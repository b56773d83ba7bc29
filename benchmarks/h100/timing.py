"""What the benchmarks of single steps share."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch

from benchmarks.llama_8b import BLOCK_TOKENS, CONFIG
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


def overlapped_ms(runner: BuiltinRunner, chunks: list[Chunk], repeats: int) -> float:
    """The mean time of steps that are each queued behind the one before, as a worker's are."""
    finish, ends_s = runner.launch(chunks), []
    for _ in range(2 + repeats):
        finish_last, finish = finish, runner.launch(chunks)
        finish_last()
        ends_s.append(time.perf_counter())
    finish()
    return 1000 * (ends_s[-1] - ends_s[1]) / repeats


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
    return scattered_chunks(runner.memory.total_blocks, [(sequences, tokens, new_tokens)])


def scattered_chunks(
    pool_blocks: int,
    parts: Sequence[tuple[int, int, int]],
    prefixes: int = 1,
    prefix_tokens: int = 0,
) -> list[Chunk]:
    """Each part is so many sequences, of so many tokens, of which so many are new.

    Before those tokens, each sequence has one of the shared prefixes.
    """
    rng = random.Random(str(parts))
    free = iter(rng.sample(range(pool_blocks), pool_blocks))
    shared = cycle([list(islice(free, prefix_tokens // BLOCK_TOKENS)) for _ in range(prefixes)])
    return [
        Chunk(
            tokens=rng.choices(range(CONFIG["bos_token_id"]), k=new_tokens),
            start=prefix_tokens + tokens - new_tokens,
            blocks=next(shared) + [next(free) for _ in range(tokens // BLOCK_TOKENS + 1)],
            sampling=SAMPLING,
        )
        for sequences, tokens, new_tokens in parts
        for _ in range(sequences)
    ]
