"""Writes a seeded random checkpoint in FP8, so that two engines can load the same weights.

That matters most for a mixture of experts, whose speed depends on how its tokens are routed. These
weights spread tokens over all the experts, which is the most that a step can have to read.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.llama_8b import write_model
from tests.support.fp8_blocks import QWEN_QUANTIZATION, quantize_blocks
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.linear import FP8_MAX, to_fp8
from worker.engines.builtin.weight_sources import RandomWeights

# "tensor" is what vLLM's `--quantization fp8` makes, and "block" is what Qwen publishes.
QUANTIZATIONS = {
    "tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "block": QWEN_QUANTIZATION,
}
_WRITERS = 8


class _Shards:
    """To save time, all layers have copies of the same matrices, but for their routers."""

    def __init__(self, model: Architecture, scales: str) -> None:
        self._model, self._scales = model, scales
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._matrices = cache(self._make_matrices)

    def ends(self) -> dict[str, torch.Tensor]:
        hidden = self._model.hidden_size
        table = (self._model.vocab_size, hidden)
        return self._plain({"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)})

    def layer(self, index: int) -> dict[str, torch.Tensor]:
        model, prefix = self._model, f"model.layers.{index}"
        shapes = {
            "input_layernorm": (model.hidden_size,),
            "post_attention_layernorm": (model.hidden_size,),
        }
        if model.qk_norm:
            shapes |= {f"self_attn.{each}_norm": (model.head_dim,) for each in "qk"}
        if model.experts:
            shapes["mlp.gate"] = (model.experts.count, model.hidden_size)
        own = self._plain({f"{prefix}.{module}": shape for module, shape in shapes.items()})
        return own | {f"{prefix}.{name}": each for name, each in self._matrices().items()}

    def _make_matrices(self) -> dict[str, torch.Tensor]:
        model, layout = self._model, self._model.experts
        shapes = {
            module: (outputs, inputs)
            for modules, inputs in model.linears.values()
            for module, outputs in modules.items()
        }
        up = (model.intermediate_size, model.hidden_size)
        for expert in range(layout.count if layout else 0):
            shapes |= {each.format(expert=expert): up for each in layout.gate_up}
            shapes[layout.down.format(expert=expert)] = up[::-1]
        tensors = {}
        for module, shape in shapes.items():
            weight = self._random(f"{module}.weight", shape).float()
            if self._scales == "block":
                stored = dict(
                    zip(("weight", "weight_scale_inv"), quantize_blocks(weight), strict=True)
                )
            else:
                scale = weight.abs().max() / FP8_MAX
                stored = {"weight": to_fp8(weight / scale), "weight_scale": scale}
            tensors |= {f"{module}.{name}": each.cpu() for name, each in stored.items()}
        return tensors

    def _plain(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return {f"{m}.weight": self._random(f"{m}.weight", s).cpu() for m, s in shapes.items()}

    def _random(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        out = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        RandomWeights.of(self._model).fill(name, out)
        return out


def write_checkpoint(folder: Path, config: dict, scales: str = "tensor") -> Path:
    """The model with a made-up tokeniser and FP8 weights. Returns `folder`."""
    # vLLM takes every linear layer that is not listed here to be stored in FP8.
    routers = [f"model.layers.{n}.mlp.gate" for n in range(config["num_hidden_layers"])]
    quantization = QUANTIZATIONS[scales] | {"modules_to_not_convert": ["lm_head", *routers]}
    write_model(folder, config | {"quantization_config": quantization})
    model = Architecture.read(folder)
    shards = _Shards(model, scales)
    contents = [shards.ends(), *map(shards.layer, range(model.layers))]
    files = {f"model-{n:05}.safetensors": each for n, each in enumerate(contents)}
    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(lambda name: save_file(files[name], folder / name), files))
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
