"""Qwen3, which has QK norm in place of Qwen2's biases."""

from worker.engines.builtin.families.family import Biases, Size
from worker.engines.builtin.families.qwen2 import Qwen2


class Qwen3(Qwen2, frozen=True, kw_only=True):
    model_class = "Qwen3ForCausalLM"
    qk_norm = True

    head_dim: Size | None = 128
    attention_bias: bool = False

    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, output=self.attention_bias)
