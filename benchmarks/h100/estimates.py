"""FP8 steps of two shapes that the estimates of `baton plan` were not fitted to.

Each step is queued behind the one before, as a worker's are. The two models load at once, in a
process each, and are then timed in turn.
"""

import multiprocessing
import statistics
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from benchmarks.held_out_shapes import SHAPES, STEPS

if TYPE_CHECKING:
    from worker.engines.builtin.runner import BuiltinRunner

_MAX_SEQUENCES = 128
# Just enough for the largest step, so that both models fit on one H100.
_POOL_BLOCKS = 2304


@cache
def _runner(shape: str) -> "BuiltinRunner":
    # Imported here, so that the parent process does not spend its first seconds loading torch.
    from benchmarks.h100.timing import fill_with_noise
    from benchmarks.llama_8b import engine_spec
    from worker.engines.builtin.runner import BuiltinRunner

    pool = {"kv_dtype": "fp8"}
    with engine_spec(_MAX_SEQUENCES, pool, SHAPES[shape], quantization="fp8") as spec:
        runner = BuiltinRunner(spec, _POOL_BLOCKS)
    fill_with_noise(runner.memory.values)
    return runner


def load(shape: str) -> None:
    began_s = time.perf_counter()
    _runner(shape)
    print(f"{shape} loaded in {time.perf_counter() - began_s:.0f} s", flush=True)


def time_steps(shape: str) -> dict[str, float]:
    from benchmarks.h100.timing import overlapped_ms, scattered_chunks

    runner, times_ms = _runner(shape), {}
    for name, parts in STEPS.items():
        chunks = scattered_chunks(_POOL_BLOCKS, parts)
        step_ms = statistics.median(overlapped_ms(runner, chunks, repeats=3) for _ in range(3))
        if not runner.logits(chunks).isfinite().all():
            raise RuntimeError(f"the logits of {shape} in {name} are not finite")
        times_ms[name] = round(step_ms, 3)
        print(f"{shape} {name}: {times_ms[name]} ms", flush=True)
    return times_ms


def measure() -> dict:
    spawn = multiprocessing.get_context("spawn")
    figures = {}
    with ExitStack() as stack:
        pools = {shape: stack.enter_context(ProcessPoolExecutor(1, spawn)) for shape in SHAPES}
        # A model that fails to load is tried again by `time_steps`.
        wait([pool.submit(load, shape) for shape, pool in pools.items()])
        for shape, pool in pools.items():
            timing = pool.submit(time_steps, shape)
            if error := timing.exception():
                # The other shape's times are still worth saving.
                traceback.print_exception(error)
            else:
                figures[shape] = timing.result()
            pool.shutdown()
    return {"held_out_step_ms": figures}
