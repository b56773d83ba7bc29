"""The shape of Llama-3.1-8B, for benchmarks with `weights: random`."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from protocol.model import ModelSource
from tests.support.cluster import Cluster, run_cluster
from worker.settings import Batching, EngineSpec, PoolSettings

BLOCK_TOKENS = 32
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "bos_token_id": 128_000,
    "eos_token_id": 128_001,
    "torch_dtype": "bfloat16",
}


def write_config(folder: Path, config: dict[str, Any] = CONFIG) -> Path:
    """Write config.json into `folder`, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return folder


def write_model(folder: Path, config: dict[str, Any] = CONFIG) -> Path:
    """The configuration, and a made-up tokeniser of the same size with a word for each token."""
    write_config(folder, config)
    vocabulary = {f"w{token}": token for token in range(config["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages | join(' ', 'content') }}")
    return folder


def random_prompt(tokens: int) -> list[int]:
    """Of ordinary tokens, and unlike any other."""
    return random.choices(range(CONFIG["bos_token_id"]), k=tokens)


@contextmanager
def engine_spec(
    max_sequences: int,
    pool: dict[str, Any] | None = None,
    config: dict[str, Any] = CONFIG,
    **fields: Any,
) -> Iterator[EngineSpec]:
    with tempfile.TemporaryDirectory() as folder:
        yield EngineSpec(
            name="builtin",
            model=ModelSource(str(write_config(Path(folder), config))),
            pool=PoolSettings(**{"role": "decode"} | (pool or {})),
            batching=Batching(8192, max_sequences),
            max_context_tokens=32_768 + BLOCK_TOKENS,
            block_tokens=BLOCK_TOKENS,
            weights="random",
            **{"gpus": 1} | fields,
        )


@contextmanager
def live_cluster(config: dict[str, Any]) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as name:
        common = {
            "model": str(write_model(Path(name) / "model")),
            "served_name": "llama",
            "engine": "builtin",
            "weights": "random",
            "max_context_tokens": 16_384,
        }
        with run_cluster(Path(name), common | config) as cluster:
            yield cluster
