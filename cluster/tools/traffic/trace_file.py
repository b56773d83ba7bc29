"""Reads a trace in Mooncake's format: a JSON object on each line, or an array of them."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import msgspec

from cluster.tools.traffic.request import Request, text_ids
from cluster.tools.traffic.workloads import MAX_REQUESTS, MAX_TOKENS
from protocol.block_keys import blocks_for
from protocol.errors import SetupError

MAX_LINE_CHARS = 1 << 22
MAX_ARRAY_CHARS = 1 << 27
_ROW_START = re.compile(r"[^\s,]")
# What one of `hash_ids` may stand for. The format does not say, and Mooncake's own comes first.
_ID_TOKENS = (512, 256, 128, 64, 32, 16, 1024, 2048, 4096)
# A longer silence is a timestamp in other units, and would be simulated for hours.
_LONGEST_GAP_MS = 24 * 3600 * 1000


class _BadLine(Exception):
    """Its arguments are a line's number and what is wrong with it."""


class _Row(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int | str] | None = None


def read_trace(path: Path) -> list[Request]:
    """In order of arrival, the first at 0 s."""
    numbered = _read_rows(path)
    if not numbered:
        raise SetupError(f"{path} holds no request")
    # By content too, so that the order of the lines changes nothing.
    numbered.sort(key=lambda each: (each[1].timestamp, msgspec.json.encode(each[1])))
    rows = [row for _, row in numbered]
    for (number, row), before in zip(numbered[1:], rows, strict=False):
        if row.timestamp - before.timestamp > _LONGEST_GAP_MS:
            raise SetupError(
                f"{path}, line {number}: its timestamp is over a day after the one before it; "
                "timestamps are in milliseconds"
            )
    id_tokens = max(
        _ID_TOKENS,
        key=lambda size: sum(
            row.input_length // size <= len(row.hash_ids) <= blocks_for(row.input_length, size)
            for row in rows
            if row.hash_ids
        ),
    )
    ids = text_ids()
    id_of: dict[str, int] = defaultdict(lambda: next(ids))
    requests = []
    for row in rows:
        parts, left_tokens = [], row.input_length
        for hash_id in (row.hash_ids or [])[: blocks_for(left_tokens, id_tokens)]:
            parts.append((id_of[str(hash_id)], min(id_tokens, left_tokens)))
            left_tokens -= parts[-1][1]
        if left_tokens:
            parts.append((next(ids), left_tokens))
        at_s = (row.timestamp - rows[0].timestamp) / 1e3
        # Even an empty reply has drawn its end-of-sequence token.
        requests.append(Request(at_s, tuple(parts), row.input_length, max(1, row.output_length)))
    return requests


def _read_rows(path: Path) -> list[tuple[int, _Row]]:
    decoder = msgspec.json.Decoder(_Row, strict=False)
    rows = []
    number = 0
    try:
        with path.open("rb") as file:
            for number, text in _row_texts(_open_text(file)):
                rows.append((number, decoder.decode(text)))
                if len(rows) > MAX_REQUESTS:
                    raise ValueError(f"a trace may have {MAX_REQUESTS:,} requests at most")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise SetupError(f"{path} is a damaged gzip file, from line {number + 1} on") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except _BadLine as error:
        raise SetupError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}, line {number}: {error}") from None
    return rows


def _row_texts(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Each row, with the number of the line that it starts on."""
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        # Files that were joined have a byte-order mark in the middle too.
        text = line.lstrip("\ufeff\x1a").strip()
        if is_first and text.startswith("["):
            yield from _array_rows(line + file.read(MAX_ARRAY_CHARS), number)
            return
        if len(line) > MAX_LINE_CHARS:
            raise _BadLine(number, f"it is over {MAX_LINE_CHARS:,} characters long")
        if text and not text.startswith(("#", "//")):
            is_first = False
            yield number, text


def _array_rows(text: str, number: int) -> Iterator[tuple[int, str]]:
    if len(text) > MAX_ARRAY_CHARS:
        raise _BadLine(number, "an array this long must be saved as one object on each line")
    first_number, decoder = number, json.JSONDecoder()
    end = text.index("[") + 1
    number += text.count("\n", 0, end)
    while not text.startswith("]", start := _next_row_at(text, end)):
        number += text.count("\n", end, start)
        try:
            _, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _BadLine(first_number + error.lineno - 1, error.msg) from None
        yield number, text[start:end]
        number += text.count("\n", start, end)
    if text[start + 1 :].strip():
        raise _BadLine(number, "a row must be an object, and nothing may follow an array of them")


def _next_row_at(text: str, position: int) -> int:
    found = _ROW_START.search(text, position)
    return found.start() if found else len(text)


def _open_text(file: io.BufferedReader) -> IO[str]:
    data: io.BufferedReader | gzip.GzipFile = file
    if file.peek(2).startswith(b"\x1f\x8b"):
        data = gzip.GzipFile(fileobj=file)
    is_utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A byte that is not UTF-8 is harmless in a key of the user's own, and an error anywhere else.
    return io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8", errors="replace")
