"""Prints the status, once or repeatedly."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console, RenderableType
from rich.live import Live

from cluster.console import say
from cluster.tools.status.source import Json, Source
from cluster.tools.status.view import draw, draw_failure
from protocol.errors import SetupError

_REFRESH_S = 2
# A pipe has no width, and a row that is folded cannot be searched for.
_PIPE_COLUMNS = 400


def show_once(source: Source, *, as_json: bool) -> None:
    if as_json:
        say(json.dumps(source.read(), indent=2))
    else:
        _console().print(draw(source.read()))


def show_until_stopped(source: Source, *, as_json: bool) -> None:
    console = _console()
    with suppress(KeyboardInterrupt):
        if as_json or not console.is_terminal:
            for status in _statuses(source):
                if as_json:
                    say(json.dumps(status))
                else:
                    console.print(_draw_or_explain(status), "")
        else:
            with Live(console=console, auto_refresh=False) as live:
                for status in _statuses(source):
                    live.update(_draw_or_explain(status), refresh=True)


def _statuses(source: Source) -> Iterator[Json]:
    """A failure of the first read raises. Once the cluster has answered, failures are retried."""
    status = source.read()
    heard_unix_s = time.time()
    while True:
        yield status
        time.sleep(_REFRESH_S)
        try:
            status, heard_unix_s = source.read(), time.time()
        except SetupError as error:
            status = {"error": str(error), "last_heard_unix_s": round(heard_unix_s, 3)}


def _draw_or_explain(status: Json) -> RenderableType:
    return draw_failure(status) if "error" in status else draw(status)


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=_PIPE_COLUMNS)
