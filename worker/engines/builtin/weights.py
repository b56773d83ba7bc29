"""A model's parameters on its device, with the linear layers that share an input fused."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.expert_weights import load_experts
from worker.engines.builtin.experts import ExpertStack
from worker.engines.builtin.families.family import ExpertLayout
from worker.engines.builtin.linear import Fp8Linear, Linear, Scaled, UnquantizedLinear, quantize
from worker.engines.builtin.mlp import DenseMlp, Mlp, SparseMlp
from worker.engines.builtin.weight_sources import WeightSource

# Takes a router's weights, and the experts' `gate_up` and `down`.
SparseMlpType = Callable[[Tensor, ExpertStack, ExpertStack, ExpertLayout], Mlp]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    # [2, head_dim]: the norm weights of query heads, then of key heads.
    qk_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    mlp: Mlp

    @property
    def linears(self) -> dict[str, Linear]:
        """By their names in `Architecture.linears`."""
        return {"qkv": self.qkv, "output": self.output} | self.mlp.linears


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: UnquantizedLinear
    # For each layer, what its keys and its values are divided by if they are kept in FP8.
    kv_scales: list[tuple[float, float]]


def load_weights(
    model: Architecture,
    source: WeightSource,
    dtype: torch.dtype,
    device: torch.device,
    *,
    to_fp8: bool = False,
    sparse_mlp_type: SparseMlpType | None = None,
) -> Weights:
    """A linear layer or an expert is in FP8 if it is stored so, or if `to_fp8` is set. The LM head
    and the routers never are."""
    hidden = model.hidden_size

    def stacked(rows: dict[str, int], suffix: str, *columns: int) -> Tensor:
        """The named modules' parameters, one below the other."""
        out = torch.empty(sum(rows.values()), *columns, dtype=dtype, device=device)
        for module, part in zip(rows, out.split_with_sizes(list(rows.values())), strict=True):
            source.fill(f"{module}.{suffix}", part)
        return out

    def linear(prefix: str, name: str, has_bias: bool) -> Linear:
        modules, columns = model.linears[name]
        rows = {f"{prefix}.{module}": count for module, count in modules.items()}
        bias = stacked(rows, "bias") if has_bias else None
        stored = {each: source.fp8(f"{each}.weight", (n, columns)) for each, n in rows.items()}
        if not to_fp8 and not any(stored.values()):
            return UnquantizedLinear.packed(stacked(rows, "weight", columns), bias)
        parts = [
            fp8.to(device).by_channel()
            if (fp8 := stored[each])
            else quantize(stacked({each: n}, "weight", columns))
            for each, n in rows.items()
        ]
        values, scales, _ = zip(*parts, strict=True)
        weight = Scaled(torch.cat(values), torch.cat(scales))
        return Fp8Linear(weight, bias, dtype)

    def dense_mlp(prefix: str) -> Mlp:
        return DenseMlp(*(linear(prefix, name, model.biases.mlp) for name in ("gate_up", "down")))

    def sparse_mlp(prefix: str, layout: ExpertLayout) -> Mlp:
        count, width = layout.count, model.intermediate_size
        is_fused = source.holds(f"{prefix}.{layout.fused.router}.weight")
        module = layout.fused.router if is_fused else layout.router
        router = stacked({f"{prefix}.{module}": count}, "weight", hidden)
        shapes = (count, 2 * width, hidden), (count, hidden, width)
        gate_up, down = (
            load_experts(source, tensors, shape, router, to_fp8)
            for tensors, shape in zip(layout.tensors(prefix), shapes, strict=True)
        )
        return (sparse_mlp_type or _sparse_mlp_type(device))(router, gate_up, down, layout)

    def layer(prefix: str) -> Layer:
        qk_norms = {f"{prefix}.self_attn.{each}_norm": model.head_dim for each in "qk"}
        return Layer(
            attention_norm=stacked({f"{prefix}.input_layernorm": hidden}, "weight"),
            qkv=linear(prefix, "qkv", model.biases.qkv),
            qk_norm=stacked(qk_norms, "weight").view(2, -1) if model.qk_norm else None,
            output=linear(prefix, "output", model.biases.output),
            mlp_norm=stacked({f"{prefix}.post_attention_layernorm": hidden}, "weight"),
            mlp=sparse_mlp(prefix, model.experts) if model.experts else dense_mlp(prefix),
        )

    prefixes = [f"model.layers.{index}" for index in range(model.layers)]
    embedding = stacked({"model.embed_tokens": model.vocab_size}, "weight", hidden)
    tied = model.tied_embeddings
    return Weights(
        embedding=embedding,
        layers=[layer(prefix) for prefix in prefixes],
        # The head has no bias, so scaling its input scales the logits, at no cost to a step.
        final_norm=stacked({"model.norm": hidden}, "weight").mul_(model.multipliers.logits),
        head=UnquantizedLinear.packed(
            embedding if tied else stacked({"lm_head": model.vocab_size}, "weight", hidden)
        ),
        kv_scales=[(_kv_scale(source, p, "k"), _kv_scale(source, p, "v")) for p in prefixes],
    )


def _sparse_mlp_type(device: torch.device) -> SparseMlpType:
    if device.type == "cpu":
        return SparseMlp
    # CPU builds of torch come without Triton.
    from worker.engines.builtin.cuda.experts import GroupedMlp

    return GroupedMlp


def _kv_scale(source: WeightSource, prefix: str, kind: str) -> float:
    """Model Optimizer's name, then compressed-tensors', then an older one for both kinds."""
    names = (f"{kind}_proj.{kind}_scale", f"{kind}_scale", "kv_scale")
    return next(filter(None, (source.scale(f"{prefix}.self_attn.{n}") for n in names)), 1.0)
