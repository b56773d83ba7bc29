"""Reads a trace: JSON rows in Mooncake's or Bailian's format, or a CSV table."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

import msgspec

from cluster.tools.row_file import json_rows, open_decompressed, without_file_marks
from cluster.tools.traffic.request import Request, text_ids
from cluster.tools.traffic.trace_csv import csv_rows
from cluster.tools.traffic.trace_row import NumberedRow, Row, TimeUnit
from cluster.tools.traffic.trace_time import arrivals_s
from cluster.tools.traffic.workloads import MAX_REQUESTS
from protocol.block_keys import blocks_for
from protocol.errors import SetupError
from protocol.text_file import line_error, open_text

MAX_LINE_CHARS = 1 << 22
MAX_ARRAY_CHARS = 1 << 27
# The numbers of tokens that one of `hash_ids` may stand for, which the format does not state.
# Mooncake's own size comes first, so that it wins a tie.
_ID_TOKENS = (512, 256, 128, 64, 32, 16, 1024, 2048, 4096)


def read_trace(
    path: Path,
    most_requests: int | None = None,
    time_unit: TimeUnit | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Request]:
    """The trace's first requests in order of arrival, with the first arriving at 0 s."""
    numbered = _earliest_rows(path, most_requests)
    if not numbered:
        raise SetupError(f"{path} holds no request")
    times_s = arrivals_s(path, numbered, time_unit, warn)
    rows = [each.row for each in numbered]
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
    for row, at_s in zip(rows, times_s, strict=True):
        parts, left_tokens = [], row.input_length
        for hash_id in (row.hash_ids or [])[: blocks_for(left_tokens, id_tokens)]:
            parts.append((id_of[str(hash_id)], min(id_tokens, left_tokens)))
            left_tokens -= parts[-1][1]
        if left_tokens:
            parts.append((next(ids), left_tokens))
        # Even an empty reply has generated an end-of-sequence token.
        lengths = row.input_length, max(1, row.output_length)
        requests.append(Request(at_s, tuple(parts), *lengths, model=str(row.model or "")))
    return requests


def _earliest_rows(path: Path, most_requests: int | None) -> list[NumberedRow]:
    def order(each: NumberedRow) -> tuple[float, bytes]:
        # Ties are broken by content, so that the order of the lines does not affect the result.
        return each.row.timestamp, msgspec.json.encode(each.row)

    with open_decompressed(path) as data:
        # A byte that is not UTF-8 is harmless in an ignored field, and invalid in a number.
        rows = _rows(path, open_text(data, errors="replace"))
        if most_requests:
            return heapq.nsmallest(most_requests, rows, key=order)
        kept = sorted(islice(rows, MAX_REQUESTS), key=order)
        if extra := next(rows, None):
            cause = (
                f"a plan or a run may have at most {MAX_REQUESTS:,} requests; "
                "pass --requests N to replay the first N"
            )
            raise line_error(path, extra.line, cause)
    return kept


def _rows(path: Path, file: IO[str]) -> Iterator[NumberedRow]:
    """Only an array is read at once."""
    lines = enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1)
    if (first := next((each for each in lines if _has_content(each[1])), None)) is None:
        return iter(())
    opening = _without_marks(first[1]).lstrip()
    if opening.startswith("["):
        return _json_rows(path, _array_items(path, first[0], opening, file))
    checked = _checked(path, chain([first], lines))
    if opening.startswith("{"):
        return _json_rows(path, (each for each in checked if _has_content(each[1])))
    return csv_rows(path, checked)


def _json_rows(path: Path, texts: Iterator[tuple[int, str]]) -> Iterator[NumberedRow]:
    decoder = msgspec.json.Decoder(Row, strict=False)
    for number, text in texts:
        try:
            row = decoder.decode(text.strip())
        except (ValueError, RecursionError) as error:
            raise line_error(path, number, str(error)) from None
        yield NumberedRow(number, row, None if row.parent_chat_id is None else "s")


def _array_items(path: Path, number: int, opening: str, file: IO[str]) -> Iterator[tuple[int, str]]:
    array = opening + file.read(MAX_ARRAY_CHARS)
    if len(array) > MAX_ARRAY_CHARS:
        cause = (
            f"this array is over {MAX_ARRAY_CHARS:,} characters long; "
            "save the trace with one object on each line"
        )
        raise line_error(path, number, cause)
    return ((row.line, row.text) for row in json_rows(path, without_file_marks(array), number))


def _checked(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for number, line in lines:
        if len(line) > MAX_LINE_CHARS:
            raise line_error(path, number, f"this line is over {MAX_LINE_CHARS:,} characters long")
        yield number, _without_marks(line)


def _has_content(line: str) -> bool:
    """A line that is too long counts, so that it is refused."""
    text = _without_marks(line).strip()
    return len(line) > MAX_LINE_CHARS or (bool(text) and not text.startswith(("#", "//")))


def _without_marks(line: str) -> str:
    # Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
    return line.lstrip("\ufeff\x1a")
