"""Decompresses request bodies that are sent with `Content-Encoding: gzip`."""

import zlib
from collections.abc import Iterator

from protocol.errors import RequestError

# A few bytes can stand for gigabytes, so the caller checks its limits after each slice.
_SLICE_BYTES = 64 << 10
# Enough for a body of the largest size from a tool that starts a new member every 32 KiB.
_MAX_MEMBERS = 512
_GZIP_WBITS = 16 + zlib.MAX_WBITS


def is_gzip(content_encoding: str) -> bool:
    """False if the header says that the body is not encoded. Raises for any other encoding."""
    codings = [each.strip() for each in content_encoding.lower().split(",")]
    codings = [each for each in codings if each not in ("", "identity")]
    if codings not in ([], ["gzip"], ["x-gzip"]):
        raise RequestError(
            f"Content-Encoding {content_encoding!r} is not supported; send the body uncompressed, "
            "or compressed once with gzip",
            status=415,
            code="unsupported_content_encoding",
        )
    return bool(codings)


class GzipDecoder:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_WBITS)
        self._members = 1

    def slices(self, data: bytes) -> Iterator[bytes]:
        """What the next part of the body decompresses to."""
        is_pending = False
        while data or is_pending:
            if self._member.eof:
                self._begin_member()
            try:
                decoded = self._member.decompress(data, _SLICE_BYTES)
            except zlib.error as error:
                raise _not_gzip(str(error).rpartition(": ")[2]) from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            is_pending = len(decoded) == _SLICE_BYTES and not self._member.eof
            yield decoded

    def finish(self) -> None:
        if not self._member.eof:
            raise _not_gzip("it ends too early")

    def _begin_member(self) -> None:
        self._members += 1
        if self._members > _MAX_MEMBERS:
            raise _not_gzip(f"it has more than {_MAX_MEMBERS} members")
        self._member = zlib.decompressobj(_GZIP_WBITS)


def _not_gzip(cause: str) -> RequestError:
    return RequestError(f"Content-Encoding is gzip, but the body cannot be decompressed: {cause}")
