"""What trace files and prompt files share: optional gzip compression, and rows of JSON."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from protocol.errors import SetupError
from protocol.text_file import line_error

_GZIP_MAGIC = b"\x1f\x8b"
# Commas, white space and comments.
_BETWEEN_ROWS = re.compile(r"[\s,]*(?:(?:#|//).*[\s,]*)*")
# Files that were joined have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
_FILE_MARKS = re.compile(r"^\ufeff+|\x1a\s*\Z", re.MULTILINE)


class JsonRow(NamedTuple):
    # The line on which the row starts.
    line: int
    text: str
    value: object


@contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedIOBase]:
    """Streams the file's bytes. A failure to open or read them is raised as a `SetupError`."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SetupError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def without_file_marks(text: str) -> str:
    return _FILE_MARKS.sub("", text)


def json_rows(path: Path, text: str, first_line: int = 1) -> Iterator[JsonRow]:
    """The JSON values in `text`, which may follow one another or be the items of one array."""
    # Not strict, because people type tabs and line breaks into prompts.
    decoder = json.JSONDecoder(strict=False)
    start = _next_row_at(text, 0)
    in_array = text.startswith("[", start)
    start = _next_row_at(text, start + in_array)
    line = first_line + text.count("\n", 0, start)
    while start < len(text):
        if in_array and text[start] == "]":
            in_array, end = False, start + 1
        else:
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                cause = f"this row is not valid JSON ({_cause(error, first_line)})"
                raise line_error(path, line, cause) from None
            yield JsonRow(line, text[start:end], value)
        following = _next_row_at(text, end)
        line, start = line + text.count("\n", start, following), following
    if in_array:
        last_line = first_line + text.rstrip().count("\n")
        raise line_error(path, last_line, "the file ends before its array is closed with ]")


def _next_row_at(text: str, position: int) -> int:
    between = _BETWEEN_ROWS.match(text, position)
    return between.end() if between else position


def _cause(error: Exception, first_line: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        line = first_line + error.lineno - 1
        return f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return "a number has too many digits"
