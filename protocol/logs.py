"""The one logger of every Baton process. Prompts and replies are never written to it."""

import json
import logging
import logging.handlers
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

from protocol.telemetry import TelemetrySettings

log = logging.getLogger("baton")
_NEEDS_NO_QUOTES = re.compile(r"[\w./:{}-]+", re.ASCII)


def log_event(level: int, event: str, fields: Mapping[str, str | float | None]) -> None:
    """The fields are `key=value` in a text log, and keys of their own in a JSON one."""
    known = {key: value for key, value in fields.items() if value not in (None, "")}
    pairs = (f"{key}={_quote(str(value))}" for key, value in known.items())
    log.log(level, "%s %s", event, " ".join(pairs), extra={"event": {"message": event} | known})


def log_internal_error(error: Exception, **fields: str) -> None:
    """Logs where one request went wrong, but not the error's message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    described = fields | {"type": type(error).__name__, "traceback": frames}
    log_event(logging.ERROR, "internal error", described)


def _quote(text: str) -> str:
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)


class JsonFormatter(logging.Formatter):
    """One object to a line, in ASCII."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            **(getattr(record, "event", None) or {"message": record.getMessage()}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_to_stderr(settings: TelemetrySettings) -> None:
    """Ray collects a replica's standard error, but sets up no logger of ours."""
    if not log.handlers:
        # The real one: Serve may have replaced sys.stderr with a file of its own.
        handler = logging.StreamHandler(sys.__stderr__)
        as_text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
        handler.setFormatter(JsonFormatter() if settings.log_format == "json" else as_text)
        log.addHandler(handler)
        log.setLevel(settings.log_level.upper())
        log.propagate = False


def keep_log_buffers_open(logger: logging.Logger) -> None:
    """Guards the logger's buffers against libraries that configure logging, as NIXL does on import.

    `logging.config` closes every handler in the process. A file handler opens its file again, but
    a buffer forgets its file for good.
    """
    for handler in logger.handlers:
        if isinstance(handler, logging.handlers.MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]


@contextmanager
def silenced() -> Iterator[None]:
    """Hides all but errors, for simulations, whose warnings describe no real cluster."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
