"""Lets work be tried on the event loop, and given up if it turns out to need much tokenising."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

# Ids need no tokenising, but they are checked, and may be turned into text.
_IDS_WORTH_A_BYTE = 4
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
    if _left_bytes.get() is not None:
        _spend(sum(len(text.encode()) for text in texts))


def spend_on_ids(count: int) -> None:
    _spend(count // _IDS_WORTH_A_BYTE)


def _spend(text_bytes: int) -> None:
    if (left_bytes := _left_bytes.get()) is not None:
        if text_bytes > left_bytes:
            raise OverAllowance
        _left_bytes.set(left_bytes - text_bytes)
