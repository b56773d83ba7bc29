"""All of Baton's calls to NVIDIA's Model Optimizer."""

import copy
import importlib.util
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

import torch

from cluster.console import note
from cluster.tools.quantize.formats import KV_FORMATS, WEIGHT_FORMATS
from cluster.tools.quantize.progress import with_progress
from cluster.tools.verify.transformers_loading import failures_as
from protocol.errors import SetupError

# The group sizes that TensorRT-LLM's INT4 kernels take, the usual one first.
_AWQ_GROUP_SIZES = (128, 64)


def check_machine(weights: str, kv_cache: str | None) -> None:
    if not all(map(importlib.util.find_spec, ("modelopt", "accelerate"))):
        raise SetupError(
            "baton quantize needs NVIDIA's Model Optimizer; "
            "from a clone of Baton, run pip install '.[quantize]'"
        )
    for flag, name, formats in (
        ("--format", weights, WEIGHT_FORMATS),
        ("--kv-cache-dtype", kv_cache, KV_FORMATS),
    ):
        if name and formats[name].needs_gpu and not torch.cuda.is_available():
            others = " or ".join(key for key, each in formats.items() if not each.needs_gpu)
            raise SetupError(
                f"{flag} {name} needs an NVIDIA GPU to measure its accuracy, and there is none; "
                f"a CPU can produce {others}"
            )


def build_recipe(model: Any, weights: str, kv_cache: str | None) -> dict[str, Any]:
    """Model Optimizer's configuration for this model in these formats."""
    with _calling("Model Optimizer cannot be imported"):
        import modelopt.torch.quantization as mtq

    recipe: dict[str, Any] = copy.deepcopy(getattr(mtq, WEIGHT_FORMATS[weights].preset))
    if weights == "int4_awq":
        rules = {each["quantizer_name"]: each for each in recipe["quant_cfg"]}
        rules["*weight_quantizer"]["cfg"]["block_sizes"][-1] = _awq_group_size(model)
    if kv_cache:
        recipe["quant_cfg"] += copy.deepcopy(getattr(mtq, KV_FORMATS[kv_cache].preset)["quant_cfg"])
    return recipe


def calibrate(model: Any, recipe: dict[str, Any], prompts: Sequence[list[int]]) -> None:
    """Changes `model`, which from then on simulates the rounding of the quantised checkpoint."""
    import modelopt.torch.quantization as mtq

    passes = count(1)

    def run_prompts(model: Any) -> None:
        # AWQ reads the prompts twice.
        activity = "Calibrating" if (number := next(passes)) == 1 else f"Calibrating, pass {number}"
        # One at a time, so that no padding enters the statistics.
        for ids in with_progress(activity, prompts):
            model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)

    with _calling("Model Optimizer could not calibrate the model"), torch.no_grad():
        mtq.quantize(model, copy.deepcopy(recipe), run_prompts)


def export(model: Any, folder: Path) -> None:
    """Packs the weights in place, so `model` cannot be run afterwards."""
    with _calling("Model Optimizer could not write the checkpoint"), torch.no_grad():
        from modelopt.torch.export import export_hf_checkpoint

        export_hf_checkpoint(model, export_dir=folder)


def _awq_group_size(model: Any) -> int:
    widths = {each.in_features for each in model.modules() if isinstance(each, torch.nn.Linear)}
    for size in _AWQ_GROUP_SIZES:
        if not (uneven := [width for width in widths if width % size]):
            return size
    raise SetupError(
        f"--format int4_awq needs layers whose width is a multiple of {size}, "
        f"but this model has one of {min(uneven)}"
    )


@contextmanager
def _calling(failure: str) -> Iterator[None]:
    """Drops what the library prints, and shows each of its warnings once, as one line."""
    with (
        warnings.catch_warnings(record=True) as caught,
        redirect_stdout(io.StringIO()),
        failures_as(failure),
    ):
        # About the library's own code.
        warnings.filterwarnings("ignore", "To copy construct from a tensor")
        yield
    for message in dict.fromkeys(" ".join(str(each.message).split()) for each in caught):
        note(f"Model Optimizer warns: {message}")
