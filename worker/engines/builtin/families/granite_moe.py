"""Granite with a mixture of experts. Its checkpoints stack a layer's experts in one tensor."""

from worker.engines.builtin.families.family import ExpertLayout, FusedModules, Size
from worker.engines.builtin.families.granite import Granite


class GraniteMoe(Granite, frozen=True, kw_only=True):
    model_class = "GraniteMoeForCausalLM"
    # bfloat16's rounding moves some log probabilities by several nats. See docs/families.md.
    gpu_dtype = "float16"

    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def experts(self) -> ExpertLayout:
        return ExpertLayout(
            count=self.num_local_experts,
            per_token=self.num_experts_per_tok,
            intermediate_size=self.intermediate_size,
            renormalize=True,
            router="block_sparse_moe.router.layer",
            gate_up=("block_sparse_moe.input_linear",),
            down="block_sparse_moe.output_linear",
            fused=FusedModules("block_sparse_moe.router", "block_sparse_moe.experts"),
        )
