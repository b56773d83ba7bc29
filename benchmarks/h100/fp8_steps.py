"""Where the time of FP8 steps goes, at about the shapes of the throughput benchmark."""

from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.h100.timing import fill_with_noise, overlapped_ms, scattered_chunks
from benchmarks.llama_8b import engine_spec
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk

# Each part is so many sequences, of so many tokens, of which so many are new.
STEPS = {
    "decode_1x1024": [(1, 1024, 1)],
    "decode_8x1024": [(8, 1024, 1)],
    "decode_32x1024": [(32, 1024, 1)],
    "decode_64x1024": [(64, 1024, 1)],
    "decode_512x1500": [(512, 1500, 1)],
    "decode_512x1500_and_prefill_1000": [(512, 1500, 1), (1, 1000, 1000)],
    "decode_128x2112_and_prefill_2048": [(128, 2112, 1), (1, 2048, 2048)],
    "prefill_4x2048": [(4, 2048, 2048)],
}
# These come after 1 or 8 shared prefixes.
STEPS_AFTER_PREFIX = {
    "decode_128x300": [(128, 300, 1)],
    "decode_127x300_and_prefill_200": [(127, 300, 1), (1, 200, 200)],
}
PREFIX_TOKENS = 8000
# Long enough for the GPU's clock to settle at its power limit.
_TIMED_MS = 400
_OUR_KERNELS = (
    "decode",
    "shared_prefix",
    "merge",
    "prefill",
    "rotate_and_store",
    "add_norm",
    "gated_matmul",
    "silu_mul_quantize",
    "quantize",
    "score",
    "choose",
    "multiply_grouped",
)


def kernel_ms(runner: BuiltinRunner, chunks: list[Chunk]) -> dict[str, float]:
    """Kernels start early and wait, so each is charged from the end of the one before it."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        runner.run(chunks)
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    totals_us: Counter[str] = Counter()
    last_end_us = 0
    for event in sorted(kernels, key=lambda event: event.time_range.end):
        name = (
            event.name[1:] if event.name[1:] in (*_OUR_KERNELS, "sample") else "products and other"
        )
        totals_us[name] += event.time_range.end - max(event.time_range.start, last_end_us)
        last_end_us = event.time_range.end
    return {name: round(total_us / 1e3, 2) for name, total_us in totals_us.items()}


def measure() -> dict:
    with engine_spec(520, {"kv_dtype": "fp8"}, quantization="fp8") as spec:
        runner = BuiltinRunner(spec)
    fill_with_noise(runner.memory.values)
    blocks = runner.memory.total_blocks
    steps = {name: scattered_chunks(blocks, parts) for name, parts in STEPS.items()}
    steps |= {
        f"{name}_after_{count}x{PREFIX_TOKENS}": scattered_chunks(
            blocks, parts, count, PREFIX_TOKENS
        )
        for count in (1, 8)
        for name, parts in STEPS_AFTER_PREFIX.items()
    }
    figures = {}
    for name, chunks in steps.items():
        repeats = round(_TIMED_MS / overlapped_ms(runner, chunks, 1)) + 1
        figures[name] = {"step_ms": round(overlapped_ms(runner, chunks, repeats), 2)}
        if not torch.isfinite(runner.logits(chunks)).all():
            raise RuntimeError(f"the logits of {name} are not finite")
    # Afterwards, as the profiler slows every later launch.
    for name, chunks in steps.items():
        figures[name]["kernel_ms"] = kernel_ms(runner, chunks)
    return {"fp8_steps": figures}
