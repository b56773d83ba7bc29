"""Counts a run's results, and shows them on standard error."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import NoReturn

from rich.console import Console
from rich.live import Live
from rich.text import Text

from cluster.console import note
from cluster.tools.batch.output_file import Json

_REDRAW_S = 0.5
# Where standard error is a log and not a terminal.
_LOG_INTERVAL_S = 10


class Progress:
    def __init__(self, total_rows: int) -> None:
        self.total_rows = total_rows
        self.done_rows = 0
        self.failed_rows = 0
        self._new_rows = self._prompt_tokens = self._cached_tokens = self._output_tokens = 0
        self._started_s = monotonic()

    def count_earlier(self, *, has_failed: bool) -> None:
        self.done_rows += 1
        self.failed_rows += has_failed

    def count(self, response: Json | None, error: Json | None) -> None:
        self.count_earlier(has_failed=error is not None)
        self._new_rows += 1
        # The Responses API has other names for these.
        usage = ((response or {}).get("body") or {}).get("usage") or {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        self._prompt_tokens += usage.get("prompt_tokens") or usage.get("input_tokens") or 0
        self._output_tokens += usage.get("completion_tokens") or usage.get("output_tokens") or 0
        self._cached_tokens += details.get("cached_tokens") or 0

    async def show(self, activity: Callable[[], str]) -> NoReturn:
        """Runs until it is cancelled. `activity` says what the run is doing at the moment."""
        console = Console(stderr=True)
        while not console.is_terminal:
            await asyncio.sleep(_LOG_INTERVAL_S)
            note(self._line(activity()))
        with Live(console=console, auto_refresh=False, transient=True) as live:
            while True:
                live.update(Text(self._line(activity())), refresh=True)
                await asyncio.sleep(_REDRAW_S)

    def summary(self) -> str:
        return (
            f"{self.done_rows - self.failed_rows:,} of {self.total_rows:,} rows succeeded, and "
            f"{self.failed_rows:,} failed. This run took {monotonic() - self._started_s:,.1f} s "
            f"for {self._new_rows:,} rows, with {self._prompt_tokens:,} prompt tokens "
            f"({self._cached_tokens:,} cached) and {self._output_tokens:,} output tokens."
        )

    def _line(self, activity: str) -> str:
        parts = [f"{self.done_rows:,} of {self.total_rows:,} rows", f"{self.failed_rows:,} failed"]
        if self._output_tokens:
            elapsed_s = monotonic() - self._started_s
            left_s = (self.total_rows - self.done_rows) * elapsed_s / self._new_rows
            parts.append(f"{self._output_tokens / elapsed_s:,.0f} output tokens/s")
            parts.append(f"about {timedelta(seconds=round(left_s))} left")
        # A server's message may be part of the activity.
        return "".join(filter(str.isprintable, ", ".join([*parts, activity])))
