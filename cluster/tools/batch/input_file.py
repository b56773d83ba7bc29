"""Reads a file in OpenAI's batch format, a row at a time. A broken row does not stop the rest."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from xxhash import xxh3_128_hexdigest, xxh32_digest

from cluster.tools.row_file import json_rows, open_decompressed, without_file_marks
from protocol.errors import SetupError
from protocol.text_file import open_text
from router.text.bounded_json import MAX_BODY_BYTES

ROW_ID_PREFIX = "batch_req_"
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
# A larger number goes later. This is behind every tenant, whose priorities span 2,000.
BATCH_PRIORITY = 10_000
_MAX_ROW_CHARS = MAX_BODY_BYTES
_MAX_CUSTOM_ID_CHARS = 1024
# In the order in which they decide whether two prompts can share KV.
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "prompt", "input")
# About two blocks of KV.
_PIECE_CHARS = 256
_MAX_PIECES = 512


class Row(NamedTuple):
    # A digest of the request, by which a later run knows that it has been answered.
    id: str
    line: int
    custom_id: str | int | None
    route: str = ""
    body: bytes = b""
    # Rows whose prompts begin alike have keys that begin alike.
    prefix_key: bytes = b""
    model: str | None = None
    # Why the row cannot be sent, if it cannot.
    problem: str | None = None


def broken_row(line: int, custom_id: str | int | None, problem: str) -> Row:
    return Row(_row_id(line, custom_id, problem), line, custom_id, problem=problem)


def read_rows(path: Path, model: str | None) -> Iterator[Row]:
    """`model`, if it is given, replaces the model that each row names."""
    with open_decompressed(path) as data, open_text(data, errors="surrogateescape") as file:
        try:
            for line, text in _row_texts(file):
                yield from _rows_in(path, line, text, model)
        except UnicodeDecodeError as error:
            cause = f"it is not {error.encoding.upper()} text throughout; save it as UTF-8"
            raise SetupError(f"cannot read {path}: {cause}") from None


def _row_texts(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Each row with its first line's number. That is one line, unless the row is pretty-printed."""
    parts: list[str] = []
    first_line = indent = chars = 0
    for number, line in enumerate(_lines(file), 1):
        content = line.strip()
        depth = len(line) - len(line.lstrip())
        if parts:
            is_inside = depth > indent or not content
            if (is_inside or content.startswith("}")) and chars <= _MAX_ROW_CHARS:
                parts.append(line)
                chars += len(line)
            if is_inside:
                continue
            yield first_line, "".join(parts)
            parts = []
            if content.startswith("}"):
                continue
        if content == "{":
            parts, first_line, indent, chars = [line], number, depth, 0
        elif content not in ("", "[", "]"):
            yield number, line
    if parts:
        yield first_line, "".join(parts)


def _lines(file: IO[str]) -> Iterator[str]:
    """Only the start of a line that is over the limit is kept."""
    while line := file.readline(_MAX_ROW_CHARS + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(1 << 20)
        yield line if len(line) > _MAX_ROW_CHARS else without_file_marks(line)


def _rows_in(path: Path, line: int, text: str, model: str | None) -> Iterator[Row]:
    if len(text) > _MAX_ROW_CHARS:
        yield broken_row(line, None, f"this row has more than {_MAX_ROW_CHARS:,} characters")
        return
    try:
        for each in json_rows(path, _without_array_ends(text.rstrip()), line):
            yield _row(each.line, each.value, model)
    except SetupError as error:
        # Without the file's name, so that the row's id does not depend on how that was typed.
        yield broken_row(line, None, str(error).removeprefix(f"{path}, ").partition(": ")[2])


def _without_array_ends(text: str) -> str:
    """Rows may be the items of one array, whose brackets share a line with the first and last."""
    if text.lstrip().startswith("[{"):
        text = text.replace("[", " ", 1)
    return text[:-1] if text.endswith("}]") else text


def _row(line: int, value: Any, model: str | None) -> Row:
    if not isinstance(value, dict):
        return broken_row(line, None, "this row is not a JSON object")
    custom_id = value.get("custom_id")
    if type(custom_id) not in (str, int) or len(str(custom_id)) > _MAX_CUSTOM_ID_CHARS:
        problem = f"custom_id must be a string of at most {_MAX_CUSTOM_ID_CHARS} characters"
        return broken_row(line, None, problem)
    if str(value.get("method") or "POST").upper() != "POST":
        return broken_row(line, custom_id, "method must be POST")
    route = "/v1/" + str(value.get("url")).lstrip("/").removeprefix("v1/")
    if route not in ROUTES:
        return broken_row(line, custom_id, f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body := value.get("body"), dict):
        return broken_row(line, custom_id, "body must be a JSON object")
    _adapt(body, model)
    try:
        data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
        str(custom_id).encode()
        prefix_key = _prefix_key(body)
    except RecursionError:
        return broken_row(line, custom_id, "body is nested too deeply")
    except UnicodeEncodeError:
        return broken_row(line, custom_id, "this row is not UTF-8 text; save the file as UTF-8")
    row_id = _row_id(custom_id, route, xxh3_128_hexdigest(data))
    model = str(body["model"]) if body.get("model") else None
    return Row(row_id, line, custom_id, route, data, prefix_key, model)


def _adapt(body: dict[str, Any], model: str | None) -> None:
    body.pop("stream", None)
    body.pop("stream_options", None)
    if model is not None:
        body["model"] = model
    # A priority of another type is left for the cluster to refuse.
    if type(priority := body.get("priority") or 0) is int:
        body["priority"] = BATCH_PRIORITY + max(0, priority)


def _prefix_key(body: dict[str, Any]) -> bytes:
    """A short digest of each whole piece of the prompt. Prompts under one piece stay in order."""
    text = json.dumps([body.get(name) for name in _PROMPT_FIELDS], ensure_ascii=False)
    ends = range(_PIECE_CHARS, len(text) + 1, _PIECE_CHARS)[:_MAX_PIECES]
    return b"".join(xxh32_digest(text[end - _PIECE_CHARS : end].encode()) for end in ends)


def _row_id(*identity: object) -> str:
    return ROW_ID_PREFIX + xxh3_128_hexdigest(json.dumps(identity).encode())
