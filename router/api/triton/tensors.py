"""KServe's tensors, and their binary form, which HTTP and gRPC share."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from protocol.errors import RequestError

# No input needs nearly as many, and each is a Python object.
MAX_ELEMENTS = 1024
_MAX_QUOTED_CHARS = 100
# Each datatype's character in `struct`. An element of BYTES is its length and then its bytes.
_CODES = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
_LENGTH = struct.Struct("<I")


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    # The binary form, or else the elements in row-major order.
    data: bytes | Sequence[Any]

    def elements(self) -> list[Any]:
        """Those of BYTES are text. Raises RequestError unless the data fills the shape."""
        count = math.prod(self.shape)
        if not 0 <= count <= MAX_ELEMENTS:
            raise self.error(f"must have from 0 to {MAX_ELEMENTS} elements")
        if not isinstance(self.data, bytes):
            elements = self.data
        elif self.datatype == "BYTES":
            elements = self._unpack_strings(self.data, count)
        else:
            elements = self._unpack_numbers(self.data, count)
        if len(elements) != count:
            raise self.error(f"has the shape {list(self.shape)}, but {len(elements)} element(s)")
        try:
            return [each.decode() if isinstance(each, bytes) else each for each in elements]
        except UnicodeDecodeError:
            raise self.error("is not valid UTF-8") from None

    def packed(self) -> bytes:
        """The binary form of a tensor that holds elements."""
        if self.datatype != "BYTES":
            return struct.pack(f"<{len(self.data)}{_CODES[self.datatype]}", *self.data)
        texts = (str(each).encode() for each in self.data)
        return b"".join(_LENGTH.pack(len(text)) + text for text in texts)

    def error(self, fault: str) -> RequestError:
        return RequestError(f"the input {quoted(self.name)} {fault}", param=self.name)

    def _unpack_numbers(self, data: bytes, count: int) -> Sequence[Any]:
        layout = struct.Struct(f"<{count}{_CODES[self.datatype]}")
        if len(data) != layout.size:
            raise self.error(
                f"has {len(data)} bytes, but {self.datatype} with the shape {list(self.shape)} "
                f"takes {layout.size}"
            )
        return layout.unpack(data)

    def _unpack_strings(self, data: bytes, count: int) -> list[bytes]:
        strings: list[bytes] = []
        end = 0
        while len(strings) < count and (start := end + _LENGTH.size) <= len(data):
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end])
        if end != len(data):
            raise self.error(
                f"does not hold the {count} string(s) of its shape {list(self.shape)}, each of "
                "which must follow its length in 4 bytes"
            )
        return strings


def element_type(datatype: str) -> type | None:
    """The Python type of a datatype's elements, or None if Baton does not know the datatype."""
    if datatype not in _CODES:
        return str if datatype == "BYTES" else None
    return bool if datatype == "BOOL" else float if datatype.startswith("FP") else int


def quoted(name: str) -> str:
    """For an error that names what a client sent."""
    return repr(name[:_MAX_QUOTED_CHARS])
