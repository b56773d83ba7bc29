"""The one logger of every Baton process. Prompts and replies are never written to it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from protocol.telemetry import TelemetrySettings

log = logging.getLogger("baton")


def log_to_stderr(settings: TelemetrySettings) -> None:
    """Ray collects a replica's standard error, but sets up no logger of ours."""
    if not log.handlers:
        # The real one: Serve may have replaced sys.stderr with a file of its own.
        handler = logging.StreamHandler(sys.__stderr__)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


@contextmanager
def silenced() -> Iterator[None]:
    """For simulated routers and workers, whose warnings are of no real cluster. Errors show."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
