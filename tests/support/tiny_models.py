"""Seeded checkpoints that are small enough for any test, and transformers' output for them."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tests.support.needs import require_marker
from worker.engines.builtin import families

_COMMON: dict[str, Any] = {
    "vocab_size": 512,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "llama": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        }
    },
    "mistral": {"sliding_window": 11},
    "qwen2": {"hidden_size": 96, "num_attention_heads": 6},
    "qwen3": {"head_dim": 24},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3},
    "mixtral": {"num_local_experts": 4, "sliding_window": 11},
    "qwen3_moe": {
        "head_dim": 24,
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
}
FAMILIES = tuple(families.FAMILIES)
# The others have the same layout of the KV cache, so tests of its transfer can do without them.
MAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<tool_call>", "</tool_call>"]
_TOKENIZER_TEXT = '{"name": "red river", "tags": [true, false, null], "age": 120}\n\n    yes or no'


def save_tiny_model(folder: Path, family: str, seed: int = 0, **config_overrides: Any) -> Path:
    """Write config.json and model.safetensors into `folder`, and return it."""
    require_marker("model")
    settings = copy.deepcopy(_COMMON | _BY_FAMILY[family] | config_overrides)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("norm.weight"):
            parameter.data = 1 + 0.2 * noise
        elif name.endswith("bias"):
            parameter.data = 0.1 * noise
        else:
            # With transformers' own small weights, attention is flat and output repeats one token.
            gain = 1.5 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1
            parameter.data = gain * noise * parameter.shape[-1] ** -0.5
    model.save_pretrained(folder)
    return folder


def reference_tokens(folder: Path, prompt_ids: Sequence[int], max_new_tokens: int) -> list[int]:
    """The greedy continuation in float32. It runs on past an end-of-sequence token."""
    prompt = torch.tensor([prompt_ids])
    output = _load(folder).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_new_tokens,
        do_sample=False,
    )
    return output[0, len(prompt_ids) :].tolist()


def reference_logits(folder: Path, token_ids: Sequence[int]) -> torch.Tensor:
    """[tokens, vocabulary] in float32: row `p` predicts the token at position `p + 1`."""
    with torch.inference_mode():
        return _load(folder)(torch.tensor([token_ids])).logits[0]


@lru_cache(maxsize=8)
def _load(folder: Path) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return model


def save_byte_tokenizer(folder: Path) -> Path:
    """A byte-level BPE, as grammars need. It has fewer tokens than the tiny models do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TOKENIZER_TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
