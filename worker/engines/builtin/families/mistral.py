"""Mistral, whose attention may have a sliding window."""

from worker.engines.builtin.families.family import Family, Size, Windows, windows_by_type


class Mistral(Family, frozen=True, kw_only=True):
    model_class = "MistralForCausalLM"

    max_position_embeddings: Size = 131_072
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None

    def windows(self) -> Windows:
        if self.layer_types is None:
            return (self.sliding_window,) * self.num_hidden_layers
        return windows_by_type(self.layer_types, self.num_hidden_layers, self.sliding_window)
