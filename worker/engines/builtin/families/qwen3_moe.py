"""Qwen3-MoE: Qwen3's attention, with a mixture of experts."""

from worker.engines.builtin.families.family import Biases, ExpertLayout, Family, Size, Windows
from worker.engines.builtin.refusals import unsupported


class Qwen3Moe(Family, frozen=True, kw_only=True):
    model_class = "Qwen3MoeForCausalLM"
    qk_norm = True

    # Only dense layers would use it.
    intermediate_size: Size = 6144
    max_position_embeddings: Size = 32_768
    num_key_value_heads: Size | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    num_experts: Size = 128
    # transformers 5 saves num_experts under this name.
    num_local_experts: Size | None = None
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None

    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, output=self.attention_bias)

    def windows(self) -> Windows:
        return (self.sliding_window if self.use_sliding_window else None,) * self.num_hidden_layers

    def experts(self) -> ExpertLayout:
        if self.mlp_only_layers or self.decoder_sparse_step != 1:
            raise unsupported(
                "dense layers among expert layers (mlp_only_layers or decoder_sparse_step)",
                "experts in every layer",
            )
        expert = "mlp.experts.{expert}"
        return ExpertLayout(
            count=self.num_local_experts or self.num_experts,
            per_token=self.num_experts_per_tok,
            intermediate_size=self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
            router="mlp.gate",
            gate_up=(f"{expert}.gate_proj", f"{expert}.up_proj"),
            down=f"{expert}.down_proj",
        )
