"""An order's token ids, which travel packed: a repeated field costs Python 30 ns for each."""

from array import array
from collections.abc import Iterable

from protocol.worker_pb2 import WorkOrder

TOKEN_BYTES = 4


def pack_tokens(tokens: Iterable[int]) -> bytes:
    return array("I", tokens).tobytes()


def order_tokens(order: WorkOrder) -> "array[int]":
    """A copy of the prompt and of whatever has been generated."""
    return array("I", order.packed_tokens)


def order_length(order: WorkOrder) -> int:
    return len(order.packed_tokens) // TOKEN_BYTES
