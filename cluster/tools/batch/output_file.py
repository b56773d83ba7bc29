"""The results, in OpenAI's batch format. The file is also the only record of a run's progress."""

import codecs
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from cluster.tools.batch.input_file import ROW_ID_PREFIX, Row
from protocol.errors import SetupError
from protocol.text_file import line_error

Json = dict[str, Any]
_ROW_START = f'{{"id": "{ROW_ID_PREFIX}'.encode()
_NOT_OURS = "this is not a result that baton batch wrote; choose another output file"


class EarlierResult(NamedTuple):
    line: int
    row_id: str
    has_failed: bool


class OutputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file

    def earlier_results(self) -> Iterator[EarlierResult]:
        """Read it to its end before writing. It then removes a last row that was cut short."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            text, is_whole = line.removeprefix(codecs.BOM_UTF8).strip(), line.endswith(b"\n")
            if result := _earlier_result(number, text):
                yield result
                if not is_whole:
                    self._append(b"\n")
            elif not is_whole and _ROW_START.startswith(text.rstrip(b"\0")[: len(_ROW_START)]):
                # After a power cut, the end of a file can also be zeros.
                self._file.truncate(self._file.tell() - len(line))
            elif text:
                raise line_error(self._path, number, _NOT_OURS)

    def write(self, row: Row, response: Json | None, error: Json | None) -> None:
        result = {
            "id": row.id,
            "custom_id": row.custom_id,
            "response": response,
            "error": error and error | {"line": row.line},
        }
        text = json.dumps(result, ensure_ascii=False)
        # Readers that use `str.splitlines` would end a row at these.
        for char in "\x85\u2028\u2029":
            text = text.replace(char, f"\\u{ord(char):04x}")
        self._append(text.encode(errors="backslashreplace") + b"\n")

    def _append(self, data: bytes) -> None:
        """With no buffer, so that a run that is killed loses no result that it has received."""
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            raise SetupError(
                f"cannot write to {self._path}: {error.strerror}; run the command again to resume"
            ) from None


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file, which a run needs in order to resume")
        file = path.open("a+b")
    except OSError as error:
        raise SetupError(f"cannot write to {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another baton batch is writing to {path}") from None
        yield OutputFile(path, file)
        os.fsync(file.fileno())


def _earlier_result(line: int, text: bytes) -> EarlierResult | None:
    try:
        result = json.loads(text)
        if result["id"].startswith(ROW_ID_PREFIX) and result["id"].isascii():
            return EarlierResult(line, result["id"], result["error"] is not None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return None
