"""Where the time of FP8 steps goes, at about the shapes of the throughput benchmark."""

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.h100.timing import fill_with_noise, make_chunks, median_ms
from benchmarks.llama_8b import engine_spec
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk

# Each part is so many sequences, of so many tokens, of which so many are new.
STEPS = {
    "decode_1x1024": [(1, 1024, 1)],
    "decode_64x1024": [(64, 1024, 1)],
    "decode_512x1500": [(512, 1500, 1)],
    "decode_512x1500_and_prefill_1000": [(512, 1500, 1), (1, 1000, 1000)],
    "prefill_4x2048": [(4, 2048, 2048)],
}
_OUR_KERNELS = (
    "decode",
    "merge",
    "prefill",
    "rotate_and_store",
    "add_norm",
    "silu_mul_quantize",
    "quantize",
    "score",
    "choose",
    "multiply_grouped",
)


def kernel_ms(runner: BuiltinRunner, chunks: list[Chunk]) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        runner.run(chunks)
    totals: dict[str, float] = {}
    for event in profiler.key_averages():
        name = event.key[1:] if event.key[1:] in (*_OUR_KERNELS, "sample") else "products and other"
        totals[name] = round(totals.get(name, 0) + event.self_device_time_total / 1e3, 2)
    return totals


def measure() -> dict:
    with engine_spec(520, {"kv_dtype": "fp8"}, quantization="fp8") as spec:
        runner = BuiltinRunner(spec)
    fill_with_noise(runner.memory.values)
    steps = {
        name: [c for p in parts for c in make_chunks(runner, *p)] for name, parts in STEPS.items()
    }
    figures = {}
    for name, chunks in steps.items():
        figures[name] = {"step_ms": round(median_ms(lambda c=chunks: runner.run(c), 8), 2)}
        if not torch.isfinite(runner.logits(chunks)).all():
            raise RuntimeError(f"the logits of {name} are not finite")
    # Afterwards, as the profiler slows every later launch.
    for name, chunks in steps.items():
        figures[name]["kernel_ms"] = kernel_ms(runner, chunks)
    return {"fp8_steps": figures}
