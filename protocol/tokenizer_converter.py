"""Prints the tokenizer.json for a tiktoken or tekken file. `tokenizer_conversion` runs it.

The arguments are the file, and the expression that splits text, which may be empty.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

# The first versions of tekken.json do not list them.
_EARLY_SPECIAL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""


def _from_tiktoken(file: Path, pattern: str) -> Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    options = {"pattern": pattern} if pattern else {}
    converter: Any = TikTokenConverter
    tokenizer: Tokenizer = converter(str(file), **options).converted()
    return tokenizer


def _from_tekken(file: Path) -> Tokenizer:
    """Tekken is tiktoken with the special tokens in front.

    transformers' own converter for it is not used, as older releases need mistral-common for that.
    """
    tekken = json.loads(file.read_bytes())
    config = tekken["config"]
    names = {each["rank"]: each["token_str"] for each in tekken.get("special_tokens") or ()}
    names = names or dict(enumerate(_EARLY_SPECIAL_TOKENS.split()))
    special_count = config.get("default_num_special_tokens", len(names))
    special = [names.get(rank, f"<SPECIAL_{rank}>") for rank in range(special_count)]
    # The file may list more tokens than the model uses.
    size = config.get("default_vocab_size", sys.maxsize)
    lines = [
        f"{each['token_bytes']} {token_id}\n"
        for token_id, each in zip(range(special_count, size), tekken["vocab"], strict=False)
    ]
    with tempfile.TemporaryDirectory() as folder:
        (ranks := Path(folder) / "ranks").write_text("".join(lines))
        content = json.loads(_from_tiktoken(ranks, config["pattern"]).to_str())
    content["model"]["vocab"] |= {name: rank for rank, name in enumerate(special)}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_special_tokens(special)
    first = [("<s>", special.index("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    return tokenizer


def main(file: Path, pattern: str) -> None:
    # transformers then goes without torch, and starts seconds sooner.
    sys.modules["torch"] = None  # type: ignore[assignment]
    tokenizer = _from_tekken(file) if file.suffix == ".json" else _from_tiktoken(file, pattern)
    if not tokenizer.get_vocab_size():
        sys.exit("it has no tokens")
    sys.stdout.buffer.write(tokenizer.to_str().encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
