"""Carries the original model's tokeniser and settings over to the quantised checkpoint."""

import json
import shutil
from pathlib import Path

from protocol.errors import SetupError
from protocol.model import DESCRIPTION_FILES, read_model_json
from protocol.tokenizer_conversion import CONVERTIBLE_FILES

_QUANTIZATION_FILE = "hf_quant_config.json"
_COPIED_FILES = [
    *DESCRIPTION_FILES,
    *CONVERTIBLE_FILES,
    "additional_chat_templates/*.jinja",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "LICENSE*",
]


def read_unquantized_config(source: Path) -> dict[str, object]:
    config = read_model_json(source / "config.json")
    if config.get("quantization_config") or (source / _QUANTIZATION_FILE).exists():
        raise SetupError(f"the model in {source} is already quantised; start from the original")
    return config


def copy_source_files(source: Path, folder: Path) -> None:
    """They are copied and not saved again, since transformers would rewrite them in forms that an
    engine with an older release misreads: version 4 does not find version 5's `rope_theta`."""
    exported = read_model_json(folder / "config.json")
    for path in {path for pattern in _COPIED_FILES for path in source.glob(pattern)}:
        if path.is_file():
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    config = read_model_json(source / "config.json")
    # Of a multimodal model, transformers may have loaded the language model alone.
    if config.get("model_type") != exported["model_type"]:
        config = exported
    config["quantization_config"] = exported["quantization_config"]
    config["dtype"] = config["torch_dtype"] = exported["dtype"]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
