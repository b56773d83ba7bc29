"""A model's parameters on its device, with the products that share an input fused."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.weight_sources import WeightSource


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.linear(rows, self.weight, self.bias)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    # [2, head_dim]: the norm weights of query heads, then of key heads.
    qk_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Linear


def load_weights(
    model: Architecture, source: WeightSource, dtype: torch.dtype, device: torch.device
) -> Weights:
    hidden, intermediate = model.hidden_size, model.intermediate_size

    def stacked(rows: dict[str, int], suffix: str, *columns: int) -> Tensor:
        """The named modules' parameters, one below the other."""
        out = torch.empty(sum(rows.values()), *columns, dtype=dtype, device=device)
        for module, part in zip(rows, out.split_with_sizes(list(rows.values())), strict=True):
            source.fill(f"{module}.{suffix}", part)
        return out

    def linear(rows: dict[str, int], columns: int, bias: bool = False) -> Linear:
        return Linear(stacked(rows, "weight", columns), stacked(rows, "bias") if bias else None)

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qkv = {
            f"{attention}.q_proj": model.query_size,
            f"{attention}.k_proj": model.kv_size,
            f"{attention}.v_proj": model.kv_size,
        }
        qk_norms = {f"{attention}.q_norm": model.head_dim, f"{attention}.k_norm": model.head_dim}
        gate_up = {f"{mlp}.gate_proj": intermediate, f"{mlp}.up_proj": intermediate}
        return Layer(
            attention_norm=stacked({f"{prefix}.input_layernorm": hidden}, "weight"),
            qkv=linear(qkv, hidden, model.qkv_bias),
            qk_norm=stacked(qk_norms, "weight").view(2, -1) if model.qk_norm else None,
            output=linear({f"{attention}.o_proj": hidden}, model.query_size, model.output_bias),
            mlp_norm=stacked({f"{prefix}.post_attention_layernorm": hidden}, "weight"),
            gate_up=linear(gate_up, hidden, model.mlp_bias),
            down=linear({f"{mlp}.down_proj": hidden}, intermediate, model.mlp_bias),
        )

    embedding = stacked({"model.embed_tokens": model.vocab_size}, "weight", hidden)
    tied = model.tied_embeddings
    return Weights(
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(model.layers)],
        final_norm=stacked({"model.norm": hidden}, "weight"),
        head=Linear(embedding) if tied else linear({"lm_head": model.vocab_size}, hidden),
    )
