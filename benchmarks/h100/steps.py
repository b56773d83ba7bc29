"""Whole steps of the builtin engine beside their floors, in bfloat16.

A step is one `runner.run` call by the host's clock: packing, copies, forward pass, sampling and the
wait for its tokens. Its floor is the model's matrix products alone, replayed from a CUDA graph,
plus the KV bytes at 3.0 TB/s (decode) or cuDNN's causal attention (prefill).
"""

import dataclasses

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.h100.timing import (
    SAMPLING,
    fill_with_noise,
    graph_ms,
    make_chunks,
    median_ms,
    noise,
)
from benchmarks.llama_8b import BLOCK_TOKENS, engine_spec
from protocol.worker_pb2 import Sampling, WorkOrder
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.weights import Weights
from worker.engines.paged.runner import Chunk, TokenHistory

# (sequences, tokens in each)
DECODES = [(64, 1024), (1, 1024), (256, 1024), (8, 32_768)]
PREFILL = (4, 2048)
# Of sequences of 1,024 tokens, and of drafts for each.
VERIFY = (8, 4)
MEMORY_BYTES_PER_MS = 3.0e9
SAMPLINGS = {
    "step_ms": SAMPLING,
    "greedy_step_ms": Sampling(),
    "top_p_step_ms": Sampling(temperature=1, top_p=0.9, seed=1),
}
# Every option but a grammar, whose cost is the grammar's own.
OPTIONS = Sampling(
    temperature=1, seed=1, min_p=0.05, frequency_penalty=0.5, logit_bias={0: -1}, top_logprobs=5
)


def matrix_ms(weights: Weights, rows: int, sampled_rows: int, repeats: int) -> float:
    products = [p for layer in weights.layers for p in layer.linears.values()]
    inputs = {width: noise(rows, width) for width in {p.weight.shape[1] for p in products}}
    # As in the engine, only rows that draw a token go on from the last layer's attention.
    of_all_rows, of_sampled_rows = products[:-3], [*products[-3:], weights.head]

    def multiply() -> None:
        for product in of_all_rows:
            product(inputs[product.weight.shape[1]])
        for product in of_sampled_rows:
            product(inputs[product.weight.shape[1]][:sampled_rows])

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


def with_options(chunk: Chunk) -> Chunk:
    tokens = [0] * chunk.start + list(chunk.tokens)
    history = TokenHistory(WorkOrder(prompt_tokens=len(tokens), sampling=OPTIONS), tokens)
    return dataclasses.replace(chunk, sampling=OPTIONS, history=history)


def measure_step(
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


def verify_over_plain(runner: BuiltinRunner, sequences: int, drafts: int) -> float:
    plain = make_chunks(runner, sequences, 1024, new_tokens=1)
    verify = [dataclasses.replace(c, start=c.start + n) for c in plain for n in range(1 + drafts)]
    verify_ms, plain_ms = (median_ms(lambda c=c: runner.run(c), 50) for c in (verify, plain))
    return round(verify_ms / plain_ms, 3)


def measure() -> dict:
    # The rest of the GPU is for the floors' own tensors.
    with engine_spec(gpus=0.9, max_sequences=256) as spec:
        model, runner = Architecture.read(spec.model.folder()), BuiltinRunner(spec)
    fill_with_noise(runner.memory.values)
    token_bytes = runner.memory.block_bytes / BLOCK_TOKENS

    steps = {}
    for sequences, tokens in DECODES:
        kv_ms = sequences * tokens * token_bytes / MEMORY_BYTES_PER_MS
        chunks = make_chunks(runner, sequences, tokens, new_tokens=1)
        steps[f"decode_{sequences}x{tokens}"] = measure_step(runner, chunks, kv_ms, repeats=30)
    worst = max(each["over_floor"] for each in steps.values())
    verify = verify_over_plain(runner, *VERIFY)
    sequences, tokens = PREFILL
    chunks = make_chunks(runner, sequences, tokens, new_tokens=tokens)
    prefill = measure_step(runner, chunks, cudnn_attention_ms(model, *PREFILL), repeats=5)
    return {
        "decode_over_floor": worst,
        "prefill_over_floor": prefill["over_floor"],
        "verify_over_plain": verify,
        "steps": steps | {f"prefill_{sequences}x{tokens}": prefill},
    }
