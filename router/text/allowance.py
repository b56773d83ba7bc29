"""Gives up work midway: on the event loop if it needs much tokenising, or once its client left."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

# Ids need no tokenising, but they are checked, and may be turned into text.
_IDS_WORTH_A_BYTE = 4
_COPIED_BYTES_WORTH_A_BYTE = 4096
_left_bytes: ContextVar[int | None] = ContextVar("left_bytes", default=None)
_withdrawn: ContextVar[threading.Event | None] = ContextVar("withdrawn", default=None)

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


def until_withdrawn(work: Callable[[], T], withdrawn: threading.Event) -> T:
    """Once `withdrawn` is set, the work's next piece of tokenising raises OverAllowance."""
    earlier = _withdrawn.set(withdrawn)
    try:
        stop_if_withdrawn()
        return work()
    finally:
        _withdrawn.reset(earlier)


def stop_if_withdrawn() -> None:
    if (withdrawn := _withdrawn.get()) is not None and withdrawn.is_set():
        raise OverAllowance


def spend_on(texts: list[str]) -> None:
    if _left_bytes.get() is not None:
        _spend(sum(len(text.encode()) for text in texts))


def spend_on_ids(count: int) -> None:
    _spend(count // _IDS_WORTH_A_BYTE)


def spend_on_copies(size_bytes: int) -> None:
    _spend(size_bytes // _COPIED_BYTES_WORTH_A_BYTE)


def _spend(text_bytes: int) -> None:
    if (left_bytes := _left_bytes.get()) is not None:
        if text_bytes > left_bytes:
            raise OverAllowance
        _left_bytes.set(left_bytes - text_bytes)
