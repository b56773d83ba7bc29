"""Gets a tokenizer.json for a model that is published with a tiktoken or tekken file instead.

transformers does the conversion, in a child process, because importing it takes seconds and brings
in torch. The result is kept in the hub's cache, so each machine converts a tokeniser only once.
"""

import ast
import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from huggingface_hub import cached_assets_path

from protocol.errors import SetupError

TEKKEN_FILE = "tekken.json"
_RANK_FILES = (TEKKEN_FILE, "tiktoken.model", "*.tiktoken", "tokenizer.model")
_CODE_FILES = "tokenization*.py"
CONVERTIBLE_FILES = [*_RANK_FILES, _CODE_FILES]
_CONVERTER = Path(__file__).with_name("tokenizer_converter.py")
_TIMEOUT_S = 300


def converted_tokenizer(folder: Path, *, has_added_tokens: bool) -> str:
    """The tokeniser's JSON. `has_added_tokens` says whether tokenizer_config.json lists any."""
    file = next((each for name in _RANK_FILES for each in sorted(folder.glob(name))), None)
    if file is None:
        raise SetupError(
            f"the model has no tokenizer.json, tekken.json or tiktoken file (looked in {folder}); "
            "set the key tokenizer to a model or folder that has one"
        )
    pattern = "" if file.name == TEKKEN_FILE else _split_pattern(folder, has_added_tokens)
    try:
        inputs = (_CONVERTER.read_bytes(), file.read_bytes(), pattern.encode())
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None
    name = hashlib.sha256(b"\0".join(inputs)).hexdigest() + ".json"
    with suppress(OSError):
        return (_cache_folder() / name).read_text(encoding="utf-8")
    content = _convert(file, pattern)
    # With a read-only cache, each process converts for itself.
    with suppress(OSError):
        with NamedTemporaryFile(dir=_cache_folder(), delete=False) as partial:
            partial.write(content)
        Path(partial.name).replace(_cache_folder() / name)
    return content.decode()


def _cache_folder() -> Path:
    return cached_assets_path("baton", "tokenizers")


def _convert(file: Path, pattern: str) -> bytes:
    # -P keeps this package's modules from hiding those of the standard library.
    command = [sys.executable, "-P", str(_CONVERTER), str(file), pattern]
    # tiktoken's own cache goes by a file's path, and would miss a change of its content.
    environment = os.environ | {"TIKTOKEN_CACHE_DIR": ""}
    try:
        run = subprocess.run(command, capture_output=True, env=environment, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise SetupError(f"converting {file} took more than {_TIMEOUT_S} s") from None
    if run.returncode:
        cause = run.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise SetupError(
            f"cannot convert {file}, which must be in tiktoken's or tekken's format ({cause}); "
            "set the key tokenizer to a model or folder that has a tokenizer.json"
        )
    return run.stdout


def _split_pattern(folder: Path, has_added_tokens: bool) -> str:
    """A tiktoken file lacks the regular expression that splits text into words.

    A model that has its own states it in its tokeniser's code, which is read here and never run.
    Empty for a model with no such code, which gets Llama 3's expression, as in transformers.
    """
    files = sorted(folder.glob(_CODE_FILES))
    if not files:
        return ""
    patterns = {pattern for file in files for pattern in _patterns_in(file)}
    if len(patterns) != 1 or not has_added_tokens:
        raise SetupError(
            f"the tokeniser in {folder} is defined by {files[0].name}, and Baton does not run a "
            "model's code; set the key tokenizer to a model or folder that has a tokenizer.json"
        )
    return patterns.pop()


def _patterns_in(file: Path) -> list[str]:
    """The values assigned to `pat_str`, which is tiktoken's name for the expression."""
    patterns = []
    with suppress(OSError, SyntaxError, ValueError, TypeError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Assign([ast.Name(name) | ast.Attribute(_, name)], value) if (
                    name.lower() == "pat_str"
                ):
                    match value:
                        case ast.Constant(str(pattern)):
                            patterns.append(pattern)
                        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [parts]):
                            patterns.append(separator.join(ast.literal_eval(parts)))
    return patterns
