"""The formats that Baton writes, by their names in Model Optimizer."""

from dataclasses import dataclass

from cluster.tools.verify.thresholds import TOLERANCES, Thresholds

_FP8 = TOLERANCES["fp8"]


@dataclass(frozen=True)
class Format:
    # A preset in `modelopt.torch.quantization`.
    preset: str
    thresholds: Thresholds
    # Model Optimizer simulates NVFP4 only with CUDA kernels.
    needs_gpu: bool = False


def _thresholds(min_agreement: float, max_perplexity_change: float) -> Thresholds:
    return Thresholds(_FP8.near_tie, min_agreement, None, None, max_perplexity_change)


_FOUR_BITS = _thresholds(0.9, 0.1)
WEIGHT_FORMATS = {
    "fp8": Format("FP8_DEFAULT_CFG", _thresholds(_FP8.min_agreement, _FP8.max_perplexity_change)),
    "nvfp4": Format("NVFP4_DEFAULT_CFG", _FOUR_BITS, needs_gpu=True),
    "int4_awq": Format("INT4_AWQ_CFG", _FOUR_BITS),
}
KV_FORMATS = {
    "fp8": Format("FP8_KV_CFG", WEIGHT_FORMATS["fp8"].thresholds),
    "nvfp4": Format("NVFP4_KV_CFG", _FOUR_BITS, needs_gpu=True),
}


def default_thresholds(weights: str, kv_cache: str | None) -> Thresholds:
    """Those of the coarser format."""
    used = [WEIGHT_FORMATS[weights], *([KV_FORMATS[kv_cache]] if kv_cache else [])]
    return min((each.thresholds for each in used), key=lambda each: each.min_agreement)
