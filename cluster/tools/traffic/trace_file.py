"""Reads a trace in Mooncake's format: a JSON object on each line, or an array of them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec

from cluster.tools.row_file import json_rows, open_decompressed, without_file_marks
from cluster.tools.traffic.request import Request, text_ids
from cluster.tools.traffic.workloads import MAX_REQUESTS, MAX_TOKENS
from protocol.block_keys import blocks_for
from protocol.errors import SetupError
from protocol.text_file import line_error, open_text

MAX_LINE_CHARS = 1 << 22
MAX_ARRAY_CHARS = 1 << 27
# The numbers of tokens that one of `hash_ids` may stand for, which the format does not state.
# Mooncake's own size comes first, so that it wins a tie.
_ID_TOKENS = (512, 256, 128, 64, 32, 16, 1024, 2048, 4096)
# A longer gap suggests timestamps in another unit, and would take hours to simulate.
_LONGEST_GAP_MS = 24 * 3600 * 1000


class _Row(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int | str] | None = None
    # Of any type, since it matters only to a configuration with `models`.
    model: Any = None


def read_trace(path: Path) -> list[Request]:
    """The trace's requests in order of arrival, with the first arriving at 0 s."""
    numbered = _read_rows(path)
    if not numbered:
        raise SetupError(f"{path} holds no request")
    # Ties are broken by content, so that the order of the lines does not affect the result.
    numbered.sort(key=lambda each: (each[1].timestamp, msgspec.json.encode(each[1])))
    rows = [row for _, row in numbered]
    for (number, row), before in zip(numbered[1:], rows, strict=False):
        if row.timestamp - before.timestamp > _LONGEST_GAP_MS:
            cause = (
                "this timestamp is more than a day after the previous request's; "
                "timestamps must be in milliseconds"
            )
            raise line_error(path, number, cause)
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
        # Even an empty reply has generated an end-of-sequence token.
        lengths = row.input_length, max(1, row.output_length)
        requests.append(Request(at_s, tuple(parts), *lengths, model=str(row.model or "")))
    return requests


def _read_rows(path: Path) -> list[tuple[int, _Row]]:
    decoder = msgspec.json.Decoder(_Row, strict=False)
    rows: list[tuple[int, _Row]] = []
    with open_decompressed(path) as data:
        # A byte that is not UTF-8 is harmless in an ignored field, and invalid in a number.
        for number, text in _row_texts(path, open_text(data, errors="replace")):
            if len(rows) == MAX_REQUESTS:
                raise line_error(
                    path, number, f"a trace may have at most {MAX_REQUESTS:,} requests"
                )
            try:
                rows.append((number, decoder.decode(text)))
            except (ValueError, RecursionError) as error:
                raise line_error(path, number, str(error)) from None
    return rows


def _row_texts(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    """Each row, with the number of the line that it starts on. Only an array is read at once."""
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        # Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
        text = line.lstrip("\ufeff\x1a").strip()
        if is_first and text.startswith("["):
            array = line[line.index("[") :] + file.read(MAX_ARRAY_CHARS)
            if len(array) > MAX_ARRAY_CHARS:
                cause = (
                    f"this array is over {MAX_ARRAY_CHARS:,} characters long; "
                    "save the trace with one object on each line"
                )
                raise line_error(path, number, cause)
            for row in json_rows(path, without_file_marks(array), number):
                yield row.line, row.text
            return
        if len(line) > MAX_LINE_CHARS:
            raise line_error(path, number, f"this line is over {MAX_LINE_CHARS:,} characters long")
        if text and not text.startswith(("#", "//")):
            is_first = False
            yield number, text
