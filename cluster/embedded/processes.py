"""Ends every process that this one started, however deep, and no other."""

import ctypes
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# Freeing a GPU's memory can take a killed process several seconds.
_DEADLINE_S = 30


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, and so can still be found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    deadline_s = time.monotonic() + _DEADLINE_S
    # This repeats, because Ray replaces the processes that die.
    while (found := psutil.Process().children(recursive=True)) and time.monotonic() < deadline_s:
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(found, timeout=1)
