"""Lets work be tried on the event loop, and given up if it turns out to need much tokenising."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

_left_bytes: ContextVar[int | None] = ContextVar("left_bytes", default=None)

T = TypeVar("T")


class OverAllowance(Exception):
    pass


def within_allowance(work: Callable[[], T], most_bytes: int) -> T:
    """Raises OverAllowance before more text than that has been tokenised."""
    earlier = _left_bytes.set(most_bytes)
    try:
        return work()
    finally:
        _left_bytes.reset(earlier)


def spend_on(texts: list[str]) -> None:
    if (left_bytes := _left_bytes.get()) is not None:
        left_bytes -= sum(len(text.encode()) for text in texts)
        if left_bytes < 0:
            raise OverAllowance
        _left_bytes.set(left_bytes)
