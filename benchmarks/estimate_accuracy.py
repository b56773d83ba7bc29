"""Sets the estimates of `baton plan --gpu` beside measured and published figures.

It needs no GPU: the measurements are those in results/h100.json and in the shipped profiles.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import llama_8b, llama_70b
from benchmarks.figures import argument_parser, save
from benchmarks.held_out_shapes import SHAPES, STEPS, Parts
from cluster.config.file import parse_config
from cluster.config.profiles import read_profile
from cluster.tools.plan.data_sheets import DATA_SHEETS
from cluster.tools.plan.worker_choices import WorkerChoices
from protocol.step_costs import attention_of
from worker.engines.paged.runner import StepWork
from worker.engines.sim.profile import Profile

H100_RESULTS = Path(__file__).parent / "results/h100.json"
# A profile predicts any step, so it is also compared at the extremes.
PROFILE_STEPS = STEPS | {
    "decode_8x32768": [(8, 32_768, 1)],
    "decode_256x2048": [(256, 2048, 1)],
    "prefill_1x64": [(1, 64, 64)],
    "prefill_8192_after_24576": [(1, 32_768, 8192)],
}
# Output tokens/s for each GPU, of Llama-3.3-70B in FP8 on two GPUs. From TensorRT-LLM's
# docs/source/developer-guide/perf-overview.md at commit 03e27c7d.
PUBLISHED = {
    ("H100", 1000, 1000): 2209,
    ("H100", 8192, 1024): 398,
    ("H200", 1000, 1000): 2587,
    ("H200", 1024, 8192): 2009,
    ("H200", 8192, 1024): 537,
    ("H200", 32_768, 1024): 120,
}


def estimate(shape: dict[str, Any], gpu: str, degree: int = 1, *, fp8: bool) -> Profile:
    precision = {"quantization": "fp8", "pools": {"decode": {"kv_dtype": "fp8"}}} if fp8 else {}
    with tempfile.TemporaryDirectory() as folder:
        config = parse_config(
            {"model": str(llama_8b.write_config(Path(folder), shape))} | precision
        )
        choice = WorkerChoices(config, 1).on(config.pools["decode"], DATA_SHEETS[gpu], degree)
    return choice.profile


def step_ms(profile: Profile, parts: Parts) -> float:
    decodes = [(count, tokens) for count, tokens, new in parts if new == 1]
    prompts = [part for part in parts if part[2] > 1]
    work = StepWork(
        streams=sum(count for count, _ in decodes),
        context_tokens=sum(count * tokens for count, tokens in decodes),
        prefill_tokens=sum(count * new for count, _, new in prompts),
        attention=sum(count * attention_of(tokens - new, new) for count, tokens, new in prompts),
    )
    return profile.step_s(work) * 1e3


def beside(estimated: Profile, measured_ms: dict[str, float]) -> dict:
    estimated_ms = {name: step_ms(estimated, PROFILE_STEPS[name]) for name in measured_ms}
    return {
        name: {
            "measured_ms": round(real_ms, 2),
            "estimated_ms": round(estimated_ms[name], 2),
            "error": round(estimated_ms[name] / real_ms - 1, 3),
        }
        for name, real_ms in measured_ms.items()
    }


def full_load_tokens_per_s(profile: Profile, prompt_tokens: int, output_tokens: int) -> float:
    """For each GPU. The KV cache is full of whole requests, as TensorRT-LLM reserves them, and each
    step also computes its share of the prompts that replace the finished ones."""
    streams = profile.kv_cache_tokens // (prompt_tokens + output_tokens)
    prompts = streams / output_tokens
    work = StepWork(
        streams,
        streams * (prompt_tokens + output_tokens // 2),
        round(prompts * prompt_tokens),
        round(prompts * attention_of(0, prompt_tokens)),
    )
    return streams / profile.step_s(work) / profile.gpus_per_worker


def main() -> None:
    output = argument_parser("estimate_accuracy", __doc__).parse_args().output
    figures = {}
    for gpu in ("H100", "H200"):
        shipped = read_profile(f"llama-3.1-8b-{gpu.lower()}")
        measured_ms = {name: step_ms(shipped, parts) for name, parts in PROFILE_STEPS.items()}
        estimated = estimate(llama_8b.CONFIG, gpu, fp8=False)
        figures[f"Llama-3.1-8B on {gpu}"] = beside(estimated, measured_ms)
    for name, measured_ms in json.loads(H100_RESULTS.read_text())["held_out_step_ms"].items():
        figures[f"{name} on H100"] = beside(estimate(SHAPES[name], "H100", fp8=True), measured_ms)
    throughput = figures["Llama-3.3-70B output tokens/s per GPU"] = {}
    for (gpu, *lengths), published in PUBLISHED.items():
        estimated = full_load_tokens_per_s(estimate(llama_70b.CONFIG, gpu, 2, fp8=True), *lengths)
        throughput[f"{gpu} {lengths[0]}/{lengths[1]}"] = {
            "published": published,
            "estimated": round(estimated),
            "error": round(estimated / published - 1, 3),
        }
    save(figures, output)


if __name__ == "__main__":
    main()
