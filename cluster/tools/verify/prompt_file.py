"""Reads the user's prompts: one on each line of a text file, or JSON rows."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from cluster.tools.verify.prompt import Prompt
from protocol.errors import RequestError, SetupError
from router.generation.messages import Message, for_template
from router.generation.options import Json

MAX_PROMPTS = 10_000
MAX_FILE_BYTES = 64 << 20
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
# How JSON rows begin, whatever the file is called. A line of code or a "[draft]" does not.
_JSON_START = re.compile(r'(?:(?:#|//).*\n|\s)*(?:\[\s*)?\{\s*"')
_HAS_PROMPT_KEY = re.compile(r'"(?:prompt|messages|text)"\s*:')
_BETWEEN_ROWS = re.compile(r"(?:[\s,]|(?:#|//).*)*")
# Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
_FILE_MARKS = re.compile(r"^\ufeff+|\x1a\s*\Z", re.MULTILINE)


class _BadLine(Exception):
    """Its arguments are a line's number and what is wrong with it."""


class _Row(msgspec.Struct):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None


def read_prompts(path: Path) -> list[Prompt]:
    try:
        text = _decode(_read_bytes(path))
        rows = _json_rows(text) if _is_json(path, text) else _text_rows(text)
        prompts = [_prompt(path, number, row) for number, row in islice(rows, MAX_PROMPTS + 1)]
    except _BadLine as error:
        raise SetupError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if not prompts:
        raise SetupError(f"{path} holds no prompt")
    if len(prompts) > MAX_PROMPTS:
        raise SetupError(f"{path} has over {MAX_PROMPTS:,} prompts; give a sample of them")
    return prompts


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= MAX_FILE_BYTES:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise SetupError(f"{path} is a damaged gzip file") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB; give a sample of it")
    return data


def _decode(data: bytes) -> str:
    """Strictly: a guess at a legacy encoding would change the prompts without a word."""
    encoding = json.detect_encoding(data).removesuffix("-sig")
    try:
        text = _unix_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        before = _unix_lines(data[: error.start].decode(encoding, "replace"))
        cause = f"it is not {encoding.upper()} text; save the file as UTF-8"
        raise _BadLine(before.count("\n") + 1, cause) from None
    text = text.rstrip("\0")
    if "\0" in text:
        raise _BadLine(text.count("\n", 0, text.index("\0")) + 1, "it is binary, not text")
    return _FILE_MARKS.sub("", text)


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def _is_json(path: Path, text: str) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES:
        return True
    # A text file's first prompt may itself be a piece of JSON.
    return bool(_JSON_START.match(text) and (suffix != ".txt" or _HAS_PROMPT_KEY.search(text)))


def _text_rows(text: str) -> Iterator[tuple[int, object]]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return ((number, line) for number, line in lines if line)


def _json_rows(text: str) -> Iterator[tuple[int, object]]:
    """Each value, with the line that it starts on. They may span lines, or be in one array."""
    # Not strict, as people type a tab or a line break into a prompt.
    decoder = json.JSONDecoder(strict=False)
    start = _next_row_at(text, 0)
    in_array = text.startswith("[", start)
    start = _next_row_at(text, start + in_array)
    number = text.count("\n", 0, start) + 1
    while start < len(text):
        if in_array and text[start] == "]":
            in_array, end = False, start + 1
        else:
            try:
                row, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise _BadLine(number, f"it is not valid JSON ({_cause(error)})") from None
            yield number, row
        following = _next_row_at(text, end)
        number, start = number + text.count("\n", start, following), following
    if in_array:
        raise _BadLine(text.rstrip().count("\n") + 1, "the file ends before its array does")


def _next_row_at(text: str, position: int) -> int:
    between = _BETWEEN_ROWS.match(text, position)
    return between.end() if between else position


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else "a number is huge"


def _prompt(path: Path, number: int, value: object) -> Prompt:
    name = f"{path.name}, line {number}"
    try:
        row = _row(value)
        # Half of a surrogate pair is valid JSON, and no text.
        msgspec.json.encode(row)
        if row.messages:
            for_template(msgspec.convert(row.messages, list[Message]))
            return Prompt(name, messages=row.messages, tools=row.tools or None)
    except UnicodeError:
        raise _BadLine(number, "it has half of a surrogate pair") from None
    except (msgspec.ValidationError, RequestError, RecursionError) as error:
        raise _BadLine(number, str(error).replace("`$[", "`$.messages[")) from None
    if not row.prompt:
        raise _BadLine(number, 'it needs a "prompt" or "messages" that is not empty')
    return Prompt(name, row.prompt)


def _row(value: object) -> _Row:
    if isinstance(value, str):
        return _Row(value)
    if not isinstance(value, dict) or any(map(value.get, ("prompt", "messages"))):
        return msgspec.convert(value, _Row)
    # A row of OpenAI's batch API, or of a corpus.
    body = value.get("body")
    return msgspec.convert(body if isinstance(body, dict) else {"prompt": value.get("text")}, _Row)
