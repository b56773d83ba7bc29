"""FP8 steps of the Qwen3-30B-A3B shape beside their floors, and how many experts they touch.

A step is one `runner.run` call by the host's clock. In its floor, each group of matrix products
takes the longer of reading its weights and of its arithmetic, and only the experts that the step
touched are read. The floor adds the reading of the streams' KV, and the prompts' causal attention.
"""

import statistics

from benchmarks.h100.fp8_steps import kernel_ms
from benchmarks.h100.steps import MEMORY_BYTES_PER_MS
from benchmarks.h100.timing import fill_with_noise, make_chunks, median_ms
from benchmarks.llama_8b import engine_spec
from benchmarks.qwen3_moe import CONFIG
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk, StepWork

# Each part is so many sequences, of so many tokens, of which so many are new.
STEPS = {
    "decode_1x1100": [(1, 1100, 1)],
    "decode_8x1100": [(8, 1100, 1)],
    "decode_32x1150": [(32, 1150, 1)],
    "decode_256x1250": [(256, 1250, 1)],
    "prefill_1x1000": [(1, 1000, 1000)],
    "decode_256x1250_and_prefill_1000": [(256, 1250, 1), (1, 1000, 1000)],
    "prefill_4x2048": [(4, 2048, 2048)],
}
# What cuBLAS reaches in FP8, and cuDNN's attention in bfloat16, on the Llama-3.1-8B shape.
_MATRIX_FLOPS_PER_MS = 1.3e12
_ATTENTION_FLOPS_PER_MS = 0.6e12


def experts_touched(runner: BuiltinRunner) -> float:
    """By the last step, in a layer on average."""
    layers = runner.weights.layers
    return statistics.fmean(int(layer.mlp.counts.count_nonzero()) for layer in layers)


def floor_ms(model: Architecture, chunks: list[Chunk], touched: float) -> float:
    work = StepWork.of(chunks)
    rows = work.streams + work.prefill_tokens

    def products_ms(read_bytes: float, parameters_per_row: float) -> float:
        flops = 2 * rows * parameters_per_row
        return max(read_bytes / MEMORY_BYTES_PER_MS, flops / _MATRIX_FLOPS_PER_MS)

    expert = model.layers * model.expert_parameters_per_layer / model.experts.count
    head_bytes = 2 * model.vocab_size * model.hidden_size
    return (
        products_ms(touched * expert, model.experts.per_token * expert)
        + products_ms(model.linear_parameter_count, model.linear_parameter_count)
        + (head_bytes + work.context_tokens * model.kv_values_per_token) / MEMORY_BYTES_PER_MS
        + 4 * work.attention * model.layers * model.query_size / _ATTENTION_FLOPS_PER_MS
    )


def measure_steps(runner: BuiltinRunner, model: Architecture) -> dict:
    fill_with_noise(runner.memory.values)
    steps = {
        name: [c for p in parts for c in make_chunks(runner, *p)] for name, parts in STEPS.items()
    }
    figures = {}
    for name, chunks in steps.items():
        step_ms = median_ms(lambda c=chunks: runner.run(c), 8)
        if not runner.logits(chunks).isfinite().all():
            raise RuntimeError(f"the logits of {name} are not finite")
        touched = experts_touched(runner)
        figures[name] = {
            "step_ms": round(step_ms, 2),
            "floor_ms": round(floor_ms(model, chunks, touched), 2),
            "experts_touched": round(touched, 1),
        }
    # Afterwards, as the profiler slows every later launch.
    for name, chunks in steps.items():
        figures[name]["kernel_ms"] = kernel_ms(runner, chunks)
    return figures


def measure() -> dict:
    with engine_spec(264, {"kv_dtype": "fp8"}, CONFIG, quantization="fp8") as spec:
        model, runner = Architecture.read(spec.model.folder()), BuiltinRunner(spec)
    return {"moe_steps": measure_steps(runner, model)}
