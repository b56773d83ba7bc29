"""A library's own description of held KV, as the bytes in a ticket: MessagePack, never pickle."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from kvtransfer.errors import TransferError

T = TypeVar("T")


def encode_state(fields: Mapping[str, Any]) -> bytes:
    """Pass every field, so that one that a later release adds is carried too."""
    try:
        return msgspec.msgpack.encode(fields)
    except (TypeError, OverflowError) as error:
        raise TransferError(f"the hand-off state cannot be encoded: {error}") from None


def decode_state(state: bytes, build: Callable[[dict[str, Any]], T]) -> T:
    """Returns what `build` makes of the fields. Raises TransferError if it finds them wrong."""
    try:
        return build(msgspec.msgpack.decode(state, type=dict[str, Any]))
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError, ValueError):
        raise TransferError("the ticket's hand-off state is malformed") from None
