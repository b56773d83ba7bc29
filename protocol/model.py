"""The model that routers and workers agree on, and how each of them finds its files."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from protocol.added_tokens import add_configured_tokens, start_texts_with_bos
from protocol.errors import SetupError
from protocol.tokenizer_conversion import CONVERTIBLE_FILES, converted_tokenizer

# Small enough for every process to fetch: configuration, tokeniser and chat template.
DESCRIPTION_FILES = [
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.json",
    "*.jinja",
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
# Shows how a tokeniser normalises and splits text. Routers and workers of every release must
# agree on digests, so neither this text nor the digest's method may change.
_DIGEST_SAMPLE = "The  CAT's 1234567 caf\u00e9 cafe\u0301 \ufb01n, \u4f60\u597d!\n\n\tx_y = the(z) "
# The names that families give to the number of experts in a layer.
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelSource:
    """A hub model at one commit, or, with an empty `revision`, an absolute folder."""

    name: str
    revision: str = ""
    # Where the tokeniser and the chat template come from, if not from the model itself.
    tokenizer: "ModelSource | None" = None

    def folder(self, *, weights: bool = False) -> Path:
        """The model's folder on this node. Blocks while missing files download."""
        if not self.revision:
            return Path(self.name)
        patterns = DESCRIPTION_FILES + (WEIGHT_FILES if weights else [])
        return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=patterns))

    def tokenizer_folder(self) -> Path:
        """The folder with the tokeniser and chat template. Blocks while missing files download."""
        if self.tokenizer:
            return self.tokenizer.tokenizer_folder()
        folder = self.folder()
        if self.revision and not (folder / "tokenizer.json").exists():
            snapshot_download(self.name, revision=self.revision, allow_patterns=CONVERTIBLE_FILES)
        return folder


@dataclass(frozen=True)
class ModelLimits:
    """The limits that every model's configuration states, whatever its architecture."""

    vocab_size: int
    max_context_tokens: int | None
    # The primary end-of-sequence token comes first.
    eos_token_ids: tuple[int, ...]
    # The share of a layer's experts that one token uses, or 0 for a dense model.
    expert_fraction: float = 0

    @classmethod
    def read(cls, folder: Path) -> "ModelLimits":
        config = read_model_json(folder / "config.json")
        # Multimodal checkpoints nest their language model's configuration.
        config = config | (config.get("text_config") or {})
        generation = read_model_json(folder / "generation_config.json", required=False)
        eos_token_ids: list[int] = []
        for stated in (config.get("eos_token_id"), generation.get("eos_token_id")):
            if stated is not None:
                eos_token_ids += stated if isinstance(stated, list) else [stated]
        if not all(isinstance(each, int) for each in eos_token_ids):
            raise SetupError(f"the eos_token_id of the model in {folder} is not a whole number")
        if not isinstance(config.get("vocab_size"), int):
            raise SetupError(f"{folder / 'config.json'} states no vocab_size as an integer")
        if not isinstance(config.get("max_position_embeddings"), int | None):
            raise SetupError(f"{folder / 'config.json'}: max_position_embeddings is not an integer")
        return cls(
            config["vocab_size"],
            _context_tokens(config),
            tuple(dict.fromkeys(eos_token_ids)),
            _expert_fraction(config),
        )


def _expert_fraction(config: dict[str, Any]) -> float:
    """It only refines estimates, so a model that names these otherwise is taken as dense."""
    count = next(filter(None, map(config.get, EXPERT_COUNT_KEYS)), None)
    per_token = config.get("num_experts_per_tok")
    if isinstance(count, int) and isinstance(per_token, int) and 0 < per_token < count:
        return per_token / count
    return 0


def _context_tokens(config: dict[str, Any]) -> int | None:
    """Qwen's model cards say to add YaRN and to leave max_position_embeddings as it is."""
    stated: int | None = config.get("max_position_embeddings")
    # transformers 4 and 5 name this section differently.
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict) or (rope.get("rope_type") or rope.get("type")) != "yarn":
        return stated
    key = "original_max_position_embeddings"
    trained, factor = config.get(key) or rope.get(key) or stated, rope.get("factor") or 1
    if not isinstance(trained, int) or not isinstance(factor, int | float) or not 0 < factor < 1e6:
        raise SetupError(f"the model's YaRN configuration needs a positive factor and {key}")
    return max(stated or 0, int(trained * factor))


def read_model_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """One of a model's JSON files; empty if it is absent and not required."""
    try:
        # Given bytes, json detects UTF-16 and skips a byte-order mark.
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if required:
            raise SetupError(f"the model has no {path.name} (looked in {path.parent})") from None
        return {}
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"cannot read {path}, which is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    config = read_model_json(folder / "tokenizer_config.json", required=False)
    if path.exists():
        tokenizer = _read_tokenizer(path)
    else:
        has_added_tokens = bool(config.get("added_tokens_decoder"))
        content = converted_tokenizer(folder, has_added_tokens=has_added_tokens)
        tokenizer = Tokenizer.from_str(content)
    # Left over from training in some checkpoints, and would silently truncate prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    add_configured_tokens(tokenizer, config)
    if not path.exists() and config.get("add_bos_token"):
        start_texts_with_bos(tokenizer, config)
    return tokenizer


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        data = path.read_bytes()
        return Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # the library raises nothing narrower
        # This takes as long again as the loading, but says more clearly that a file is not JSON.
        read_model_json(path)
        raise SetupError(f"cannot read {path}: {error}") from None


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """A hash of the tokeniser's tokens, ids and merges, and of how it splits a sample text.

    A digest of the file would change whenever another version of the library saved it.
    """
    merges = json.loads(tokenizer.to_str())["model"].get("merges", [])
    content = (
        sorted(tokenizer.get_vocab(with_added_tokens=True).items()),
        [each if isinstance(each, str) else " ".join(each) for each in merges],
        tokenizer.encode(_DIGEST_SAMPLE, add_special_tokens=False).ids,
    )
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def read_tokenizer_digest(model: ModelSource) -> str:
    """Blocks while missing files download."""
    return tokenizer_digest(load_tokenizer(model.tokenizer_folder()))
