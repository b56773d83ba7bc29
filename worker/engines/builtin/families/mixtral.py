"""Mixtral: Mistral's attention, with a mixture of experts."""

from worker.engines.builtin.families.family import ExpertLayout, Family, Positive, Size, Windows


class Mixtral(Family, frozen=True, kw_only=True):
    model_class = "MixtralForCausalLM"

    max_position_embeddings: Size = 131_072
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    rope_theta: float = 1_000_000
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def windows(self) -> Windows:
        return (self.sliding_window,) * self.num_hidden_layers

    def experts(self) -> ExpertLayout:
        expert = "block_sparse_moe.experts.{expert}"
        return ExpertLayout(
            count=self.num_local_experts,
            per_token=self.num_experts_per_tok,
            intermediate_size=self.intermediate_size,
            renormalize=True,
            router="block_sparse_moe.gate",
            gate_up=(f"{expert}.w1", f"{expert}.w3"),
            down=f"{expert}.w2",
        )
