"""Reads the user's prompts: one on each line of a text file, or JSON rows."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from cluster.tools.row_file import json_rows, open_decompressed, without_file_marks
from cluster.tools.verify.prompt import Prompt
from protocol.errors import RequestError, SetupError
from protocol.text_file import decode_text, line_error
from router.generation.messages import Message, for_template
from router.generation.options import Json

MAX_PROMPTS = 10_000
MAX_FILE_BYTES = 64 << 20
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
# How JSON rows begin, whatever the file is called. A line of code or a "[draft]" does not.
_JSON_START = re.compile(r'(?:(?:#|//).*\n|\s)*(?:\[\s*)?\{\s*"')
_HAS_PROMPT_KEY = re.compile(r'"(?:prompt|messages|text)"\s*:')


class _Row(msgspec.Struct):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None


def read_prompts(path: Path) -> list[Prompt]:
    text = _read_text(path)
    rows: Iterator[tuple[int, object]]
    if _is_json(path, text):
        rows = ((row.line, row.value) for row in json_rows(path, text))
    else:
        rows = _text_rows(text)
    prompts = [_prompt(path, number, row) for number, row in islice(rows, MAX_PROMPTS + 1)]
    if not prompts:
        raise SetupError(f"{path} holds no prompt")
    if len(prompts) > MAX_PROMPTS:
        raise SetupError(f"{path} has over {MAX_PROMPTS:,} prompts; use a smaller sample")
    return prompts


def _read_text(path: Path) -> str:
    with open_decompressed(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB; use a smaller sample")
    text = decode_text(path, data).rstrip("\0")
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise line_error(path, number, "this line contains binary data (a NUL byte), not text")
    return without_file_marks(text)


def _is_json(path: Path, text: str) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES:
        return True
    # A text file's first prompt may itself be a piece of JSON.
    return bool(_JSON_START.match(text) and (suffix != ".txt" or _HAS_PROMPT_KEY.search(text)))


def _text_rows(text: str) -> Iterator[tuple[int, object]]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return ((number, line) for number, line in lines if line)


def _prompt(path: Path, number: int, value: object) -> Prompt:
    name = f"{path.name}, line {number}"
    try:
        row = _row(value)
        # Half of a surrogate pair is valid JSON, but cannot be encoded as text.
        msgspec.json.encode(row)
        if row.messages:
            for_template(msgspec.convert(row.messages, list[Message]))
            return Prompt(name, messages=row.messages, tools=row.tools or None)
    except UnicodeError:
        raise line_error(path, number, "this row has an unpaired Unicode surrogate") from None
    except (msgspec.ValidationError, RequestError, RecursionError) as error:
        raise line_error(path, number, str(error).replace("`$[", "`$.messages[")) from None
    if not row.prompt:
        raise line_error(path, number, 'this row needs a "prompt" or "messages" that is not empty')
    return Prompt(name, row.prompt)


def _row(value: object) -> _Row:
    if isinstance(value, str):
        return _Row(value)
    if not isinstance(value, dict) or any(map(value.get, ("prompt", "messages"))):
        return msgspec.convert(value, _Row)
    # A row of OpenAI's batch API, or of a corpus.
    body = value.get("body")
    return msgspec.convert(body if isinstance(body, dict) else {"prompt": value.get("text")}, _Row)
