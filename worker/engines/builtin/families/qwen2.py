"""Qwen2 and Qwen2.5, whose queries, keys and values have a bias."""

from worker.engines.builtin.families.family import Biases, Family, Size, Windows, windows_by_type


class Qwen2(Family, frozen=True, kw_only=True):
    model_class = "Qwen2ForCausalLM"

    max_position_embeddings: Size = 32_768
    num_key_value_heads: Size | None = 32
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    # Despite its name, this is the number of layers that come before the first with a window.
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    def biases(self) -> Biases:
        return Biases(qkv=True)

    def windows(self) -> Windows:
        layers = self.num_hidden_layers
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is None:
            return tuple(window if n >= self.max_window_layers else None for n in range(layers))
        return windows_by_type(self.layer_types, layers, window)
