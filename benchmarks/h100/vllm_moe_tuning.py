"""Tunes vLLM's MoE kernel for the Qwen3-30B-A3B shape: python -m benchmarks.h100.vllm_moe_tuning

vLLM ships no configuration for this shape in FP8 on an H100. This writes one, which `vllm_serve`
gives to vLLM. It prints one layer's microseconds with vLLM's default and with the best candidate.
"""

import itertools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch

from benchmarks.h100.servers import VLLM_MOE_CONFIGS
from benchmarks.h100.timing import graph_ms, noise
from benchmarks.qwen3_moe import CONFIG
from worker.engines.builtin.linear import FP8

STEP_TOKENS = (1, 8, 32, 128, 256, 512, 1280, 2048, 8192)
_EXPERTS, _PER_TOKEN = CONFIG["num_experts"], CONFIG["num_experts_per_tok"]
_HIDDEN, _WIDTH = CONFIG["hidden_size"], CONFIG["moe_intermediate_size"]
_DTYPE = "fp8_w8a8"
_SHARED_MEMORY_BYTES = 227 * 1024
# Each launch has a routing of its own, so that a small step's experts are not in the L2 cache.
_LAUNCHES = 8
_COMPILERS = 8

Config = dict[str, int]


def candidates(tokens: int) -> list[Config]:
    """vLLM's default comes first."""
    # vLLM is an extra, and every benchmark can be imported without the extras.
    from vllm.model_executor.layers.fused_moe import fused_moe

    configs = [fused_moe.get_default_config(tokens, _EXPERTS, _WIDTH, _HIDDEN, _PER_TOKEN, _DTYPE)]
    rows_per_expert = min(128, max(8, tokens * _PER_TOKEN / _EXPERTS))
    for rows, outputs, depth, warps, stages in itertools.product(
        (16, 32, 64, 128), (64, 128, 256), (128, 256), (4, 8), (3, 4)
    ):
        suits_step = rows_per_expert / 2 <= rows <= 2 * rows_per_expert
        suits_warps = rows * outputs >= 8192 if warps == 8 else rows * outputs <= 16_384
        if suits_step and suits_warps and (rows + outputs) * depth * stages <= _SHARED_MEMORY_BYTES:
            sizes = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": outputs, "BLOCK_SIZE_K": depth}
            configs.append(configs[0] | sizes | {"num_warps": warps, "num_stages": stages})
    return configs


@cache
def _weights() -> tuple[torch.Tensor, torch.Tensor]:
    shapes = (2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
    gate_up, down = (noise(_EXPERTS, *shape).to(FP8) for shape in shapes)
    return gate_up, down


def _launches(tokens: int, config: Config) -> Callable[[], None]:
    from vllm.model_executor.layers.fused_moe import fused_moe, override_config
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    torch.manual_seed(0)
    rows, scales = noise(tokens, _HIDDEN), torch.full((_EXPERTS,), 0.02, device="cuda")
    odds, experts = torch.rand(_LAUNCHES, tokens, _EXPERTS, device="cuda").topk(_PER_TOKEN)
    routings = list(zip(odds, experts.int(), strict=True))
    quantization = fp8_w8a8_moe_quant_config(scales, scales)

    def launch() -> None:
        with override_config(config):
            for routing in routings:
                fused_moe.fused_experts(rows, *_weights(), *routing, quant_config=quantization)

    return launch


def _compile(tokens: int, config: Config) -> None:
    _launches(tokens, config)()


def compile_candidates() -> None:
    """Compiling takes far longer than timing, so several processes fill Triton's cache first."""
    trials = [(tokens, config) for tokens in STEP_TOKENS for config in candidates(tokens)]
    with ProcessPoolExecutor(_COMPILERS, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, *zip(*trials, strict=True)))


def tune() -> None:
    from vllm.model_executor.layers.fused_moe import fused_moe

    best = {}
    for tokens in STEP_TOKENS:
        configs = candidates(tokens)
        times_us = [1e3 * graph_ms(_launches(tokens, each), 5) / _LAUNCHES for each in configs]
        best[tokens] = configs[times_us.index(min(times_us))]
        print(f"{tokens} tokens: {times_us[0]:.0f} by default, {min(times_us):.0f} tuned")
    VLLM_MOE_CONFIGS.mkdir(exist_ok=True)
    name = fused_moe.get_config_file_name(_EXPERTS, _WIDTH, _DTYPE)
    (VLLM_MOE_CONFIGS / name).write_text(json.dumps(best, indent=2) + "\n")


if __name__ == "__main__":
    compile_candidates()
    tune()
