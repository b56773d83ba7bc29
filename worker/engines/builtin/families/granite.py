"""IBM's dense Granite models: Llama, with four constant factors."""

from worker.engines.builtin.families.family import Multipliers, Positive
from worker.engines.builtin.families.llama import Llama


class Granite(Llama, frozen=True, kw_only=True):
    model_class = "GraniteForCausalLM"

    embedding_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    attention_multiplier: Positive = 1
    logits_scaling: Positive = 1

    def multipliers(self) -> Multipliers:
        return Multipliers(
            embedding=self.embedding_multiplier,
            residual=self.residual_multiplier,
            attention=self.attention_multiplier,
            logits=1 / self.logits_scaling,
        )
