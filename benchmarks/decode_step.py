"""Whole steps of the builtin engine beside their floors, for the Llama-3.1-8B shape in bfloat16.

    python -m benchmarks.decode_step [--output FILE]

A step is one `runner.run` call by the host's clock: packing, copies, forward pass, sampling and the
wait for its tokens. Its floor is the model's matrix products alone, replayed from a CUDA graph,
plus the KV bytes at 3.0 TB/s (decode) or cuDNN's causal attention (prefill).
"""

import dataclasses
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.figures import argument_parser, save
from benchmarks.llama_8b import write_config
from protocol.model import ModelSource
from protocol.worker_pb2 import Sampling, WorkOrder
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.weights import Weights
from worker.engines.paged.runner import Chunk, History
from worker.settings import Batching, EngineSpec, PoolSettings

# (sequences, tokens in each)
DECODES = [(64, 1024), (1, 1024), (256, 1024), (8, 32_768)]
PREFILL = (4, 2048)
BLOCK_TOKENS = 32
MEMORY_BYTES_PER_MS = 3.0e9
SAMPLINGS = {
    "step_ms": Sampling(temperature=1, seed=1),
    "greedy_step_ms": Sampling(),
    "top_p_step_ms": Sampling(temperature=1, top_p=0.9, seed=1),
}
# Every option but a grammar, whose cost is the grammar's own.
OPTIONS = Sampling(
    temperature=1, seed=1, min_p=0.05, frequency_penalty=0.5, logit_bias={0: -1}, top_logprobs=5
)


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


def matrix_ms(weights: Weights, rows: int, sampled_rows: int, repeats: int) -> float:
    products = [p for lr in weights.layers for p in (lr.qkv, lr.output, lr.gate_up, lr.down)]
    inputs = {width: noise(rows, width) for width in {p.weight.shape[1] for p in products}}

    def multiply() -> None:
        for product in products:
            product(inputs[product.weight.shape[1]])
        weights.head(inputs[weights.head.weight.shape[1]][:sampled_rows])

    return graph_ms(multiply, repeats)


def cudnn_attention_ms(model: Architecture, sequences: int, tokens: int) -> float:
    queries = noise(sequences, model.heads, tokens, model.head_dim)
    keys, values = noise(2, sequences, model.kv_heads, tokens, model.head_dim)

    def attend() -> None:
        for _ in range(model.layers):
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, enable_gqa=True
            )

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return graph_ms(attend, repeats=10)


def make_chunks(runner: BuiltinRunner, sequences: int, tokens: int, new_tokens: int) -> list[Chunk]:
    """Each sequence's last `new_tokens`, in blocks scattered over the whole pool."""
    rng = random.Random(0)
    free = rng.sample(range(runner.memory.total_blocks), runner.memory.total_blocks)
    return [
        Chunk(
            tokens=rng.choices(range(runner.vocab_size), k=new_tokens),
            start=tokens - new_tokens,
            blocks=[free.pop() for _ in range(tokens // BLOCK_TOKENS)],
            sampling=None,
        )
        for _ in range(sequences)
    ]


def with_options(chunk: Chunk) -> Chunk:
    tokens = [0] * chunk.start + list(chunk.tokens)
    history = History(WorkOrder(prompt_tokens=len(tokens), sampling=OPTIONS), tokens)
    return dataclasses.replace(chunk, sampling=OPTIONS, history=history)


def measure(
    runner: BuiltinRunner, chunks: list[Chunk], attention_ms: float, repeats: int
) -> dict[str, float]:
    figures = {}
    for name, sampling in SAMPLINGS.items():
        for chunk in chunks:
            chunk.sampling = sampling
        figures[name] = median_ms(lambda: runner.run(chunks), repeats)
    asking = [with_options(chunk) for chunk in chunks]
    figures["options_step_ms"] = median_ms(lambda: runner.run(asking), repeats)
    if not runner.logits(chunks).isfinite().all():
        raise RuntimeError("the step's logits are not finite")
    rows = sum(len(chunk.tokens) for chunk in chunks)
    figures["matrix_ms"] = matrix_ms(runner.weights, rows, len(chunks), repeats)
    figures["floor_ms"] = figures["matrix_ms"] + attention_ms
    figures["over_floor"] = figures["step_ms"] / figures["floor_ms"]
    return {name: round(value, 3) for name, value in figures.items()}


def start_runner(folder: Path) -> BuiltinRunner:
    spec = EngineSpec(
        name="builtin",
        model=ModelSource(str(folder)),
        pool=PoolSettings(role="decode"),
        batching=Batching(step_tokens=8192, max_sequences=256),
        max_context_tokens=32_768,
        block_tokens=BLOCK_TOKENS,
        weights="random",
        gpus=0.9,  # The rest is for the floors' own tensors.
    )
    return BuiltinRunner(spec)


def main() -> None:
    output = argument_parser("decode_step", __doc__).parse_args().output
    with tempfile.TemporaryDirectory() as folder:
        model = Architecture.read(write_config(Path(folder)))
        runner = start_runner(Path(folder))
    # Zeros would draw less power, and so run faster, than real KV.
    runner.memory.values.normal_()
    token_bytes = runner.memory.block_bytes / BLOCK_TOKENS

    steps = {}
    for sequences, tokens in DECODES:
        kv_ms = sequences * tokens * token_bytes / MEMORY_BYTES_PER_MS
        chunks = make_chunks(runner, sequences, tokens, new_tokens=1)
        steps[f"decode_{sequences}x{tokens}"] = measure(runner, chunks, kv_ms, repeats=50)
    sequences, tokens = PREFILL
    chunks = make_chunks(runner, sequences, tokens, new_tokens=tokens)
    attention_ms = cudnn_attention_ms(model, sequences, tokens)
    steps[f"prefill_{sequences}x{tokens}"] = measure(runner, chunks, attention_ms, repeats=5)

    save({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "steps": steps}, output)


if __name__ == "__main__":
    main()
