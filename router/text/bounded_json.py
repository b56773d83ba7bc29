"""Parses a client's JSON within limits that keep the parsing short and small."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import msgspec

from protocol.errors import RequestError

# A million tokens of escaped text fit.
MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128
# The parser holds the GIL, and each of these is an object to it. 16 MiB of `[]` would take seconds.
MAX_STRINGS_AND_CONTAINERS = 250_000
MAX_VALUES = 2_000_000

# What a parsed string, array or object takes beside its text.
_OBJECT_BYTES = 100
_CHUNK_BYTES = 1 << 16
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)).difference(b"[{]}"))
_NAMED = re.compile(r"at `\$\.(\w+)|missing required field `(\w+)`$")

T = TypeVar("T")


class Body(NamedTuple):
    data: bytes
    # Strings, arrays and objects. Its numbers cost little more than their bytes.
    objects: int

    @property
    def parsed_bytes(self) -> int:
        """An estimate of its memory once it has been parsed."""
        return len(self.data) + _OBJECT_BYTES * self.objects


class JsonGauge:
    """Measures JSON a chunk at a time without building it, and refuses what is over a limit."""

    def __init__(self) -> None:
        self.objects = self._values = 0
        self.next_document()

    def next_document(self) -> None:
        """The counts go on, so that the limits hold for all the documents together."""
        self._quoted = False
        self._open_escape = b""
        self._depth = 0

    def feed_whole(self, document: bytes) -> None:
        self.next_document()
        for start in range(0, len(document), _CHUNK_BYTES):
            self.feed(document[start : start + _CHUNK_BYTES])

    def feed(self, chunk: bytes) -> None:
        chunk = self._open_escape + chunk
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if chunk.endswith(b"\\") else b""
        stretches = chunk.split(b'"')
        unquoted = b"".join(stretches[self._quoted :: 2])
        self.objects += (len(stretches) - self._quoted) // 2
        self._quoted ^= len(stretches) % 2 == 0
        steps = unquoted.translate(_DEPTH_STEPS, _ALL_BUT_BRACKETS)
        opened = steps.count(1)
        self.objects += opened
        self._values += unquoted.count(b",")
        if self.objects > MAX_STRINGS_AND_CONTAINERS:
            raise too_large(f"{MAX_STRINGS_AND_CONTAINERS} strings, arrays and objects")
        if self._values > MAX_VALUES:
            raise too_large(f"{MAX_VALUES} values")
        if self._depth + opened > MAX_DEPTH:
            depths = accumulate(memoryview(steps).cast("b"), initial=self._depth)
            if max(depths) > MAX_DEPTH:
                raise RequestError(f"the JSON is nested more than {MAX_DEPTH} deep")
        self._depth += 2 * opened - len(steps)


def parse_body(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.ValidationError:
        with naming_the_field():
            raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def parse_embedded(text: str, gauge: JsonGauge) -> dict[str, Any] | None:
    """An object that a body holds as a string; None if the string is something else."""
    data = text.encode()
    gauge.feed_whole(data)
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError:
        return None


@contextmanager
def naming_the_field(param: str | None = None) -> Iterator[None]:
    """For a body, or for the value of its field `param`."""
    try:
        yield
    except msgspec.ValidationError as error:
        if param is not None:
            raise RequestError(
                f"{param}: {error}".replace("`$", f"`{param}"), param=param
            ) from None
        named = _NAMED.search(str(error)[-1000:])
        param = (named[1] or named[2]) if named else None
        raise RequestError(str(error).replace("`$.", "`"), param=param) from None


def too_large(limit: str) -> RequestError:
    return RequestError(f"the body has more than {limit}", status=413, code="request_too_large")
