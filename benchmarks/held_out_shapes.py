"""Two model shapes that the estimates of `baton plan` were not fitted to, and the steps to time."""

from typing import Any

from benchmarks import qwen3_moe

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": qwen3_moe.CONFIG,
    "Qwen3-14B": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": False,
    },
}
# Each part is so many sequences, of so many tokens, of which so many are new.
Parts = list[tuple[int, int, int]]
STEPS: dict[str, Parts] = {
    "decode_1x1024": [(1, 1024, 1)],
    "decode_8x4096": [(8, 4096, 1)],
    "decode_32x1024": [(32, 1024, 1)],
    "decode_128x512": [(128, 512, 1)],
    "decode_32x1024_and_prefill_480": [(32, 1024, 1), (1, 480, 480)],
    "prefill_1x1024": [(1, 1024, 1024)],
    "prefill_4x2048": [(4, 2048, 2048)],
}
