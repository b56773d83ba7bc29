"""Llama 2 and 3, and the many models that are published in their format."""

from worker.engines.builtin.families.family import Biases, Family


class Llama(Family, frozen=True, kw_only=True):
    model_class = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, output=self.attention_bias, mlp=self.mlp_bias)
