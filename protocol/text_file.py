"""Turns the bytes of a user's file into text, in whichever Unicode encoding it was saved."""

import io
import json
import re
from pathlib import Path
from typing import IO, Any

from protocol.errors import SetupError

# A file that was converted to Windows line breaks twice has "\r\r\n".
_LINE_BREAK = re.compile(r"\r{0,8}\n|\r")


def line_error(path: Path, line: int, cause: str) -> SetupError:
    return SetupError(f"{path}, line {line}: {cause}")


def open_text(data: IO[bytes] | io.BufferedIOBase, **options: Any) -> IO[str]:
    """Streams UTF-8, UTF-16 or UTF-32 as text. `options` are those of `io.TextIOWrapper`."""
    buffered = io.BufferedReader(data)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]), **options)


def decode_text(path: Path, data: bytes) -> str:
    """The text of the file at `path`, whose bytes are `data`, with every line break as "\\n".

    A legacy encoding is refused, because guessing one could change the text without a warning.
    """
    try:
        return _LINE_BREAK.sub("\n", open_text(io.BytesIO(data), newline="").read())
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        cause = f"this line is not {error.encoding.upper()} text; save the file as UTF-8"
        raise line_error(path, len(_LINE_BREAK.findall(before)) + 1, cause) from None
