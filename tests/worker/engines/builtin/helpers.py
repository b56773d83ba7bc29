import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
import torch

from protocol.errors import SetupError
from protocol.model import ModelSource
from protocol.worker_pb2 import Sampling
from tests.support.tiny_models import reference_logits
from worker.engines.paged.runner import Chunk, Drawn
from worker.settings import Batching, EngineSpec, PoolSettings

ON_GPU = torch.cuda.is_available()
KERNEL_DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# Triton's interpreter has no bfloat16 arithmetic.
KERNEL_DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
GREEDY = Sampling()


def make_spec(folder: Path, kv_cache_tokens: int | None = 2048, **fields: Any) -> EngineSpec:
    defaults = {"batching": Batching(512, 24), "max_context_tokens": 1024, "block_tokens": 4}
    pool = PoolSettings(role="decode", kv_cache_tokens=kv_cache_tokens, **fields.pop("pool", {}))
    return EngineSpec("builtin", ModelSource(str(folder)), pool, **(defaults | fields))


def write_config(folder: Path, **overrides: Any) -> Path:
    """A small Llama config.json. An override of ... leaves its key out."""
    config = {
        "model_type": "llama",
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    } | overrides
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    return folder


@contextmanager
def one_line_error(match: str) -> Iterator[None]:
    with pytest.raises(SetupError, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """That of the worst row; NaN if any value is."""
    actual, expected = actual.cpu().double(), expected.double()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def scattered_tables(lengths: Sequence[int], block_tokens: int, blocks: int) -> list[list[int]]:
    free = random.Random(0).sample(range(blocks), blocks)
    return [[free.pop() for _ in range(length // block_tokens + 1)] for length in lengths]


def error_over_mixed_steps(
    logits_of: Callable[[Sequence[Chunk]], torch.Tensor],
    folder: Path,
    lengths: Sequence[int],
    block_tokens: int,
    blocks: int,
    longest_chunk: int,
) -> float:
    """Compute random sequences in random chunks and batches, and compare with transformers."""
    rng = random.Random(1)
    sequences = [[rng.randrange(512) for _ in range(length)] for length in lengths]
    references = [reference_logits(folder, sequence) for sequence in sequences]
    tables = scattered_tables(lengths, block_tokens, blocks)
    done = [0] * len(lengths)
    actual, expected = [], []
    while waiting := [i for i, length in enumerate(lengths) if done[i] < length]:
        decode_only = rng.random() < 0.4
        chunks = []
        for i in rng.sample(waiting, rng.randint(1, len(waiting))):
            size = 1 if decode_only or rng.random() < 0.3 else rng.randint(2, longest_chunk)
            start, done[i] = done[i], min(done[i] + size, lengths[i])
            sampling = GREEDY if done[i] == lengths[i] or rng.random() < 0.8 else None
            chunks.append(Chunk(sequences[i][start : done[i]], start, tables[i], sampling))
            if sampling is not None:
                expected.append(references[i][done[i] - 1])
        actual.append(logits_of(chunks).cpu())
    return relative_error(torch.cat(actual), torch.stack(expected))


def generate(
    run: Callable[[Sequence[Chunk]], Drawn],
    prompts: Sequence[list[int]],
    tables: Sequence[list[int]],
    new_tokens: int,
    sampling: Sampling = GREEDY,
) -> list[list[int]]:
    """Continue the prompts in one batch."""
    outputs: list[list[int]] = [[] for _ in prompts]
    chunks = [Chunk(p, 0, table, sampling) for p, table in zip(prompts, tables, strict=True)]
    for _ in range(new_tokens):
        for chunk, output, token in zip(chunks, outputs, run(chunks).tokens, strict=True):
            output.append(token)
            chunk.start, chunk.tokens = chunk.start + len(chunk.tokens), [token]
    return outputs
