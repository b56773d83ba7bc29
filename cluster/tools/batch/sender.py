"""Keeps a window of rows in flight, tries again where that can help, and records each result."""

import asyncio
import random
from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from cluster.tools.batch.client import Answer, Client
from cluster.tools.batch.input_file import Row
from cluster.tools.batch.output_file import Json
from cluster.tools.batch.window import Window
from protocol.errors import SetupError

# For a request that the cluster takes and then fails.
MAX_FAILURES = 4
# Long enough for a cluster's routers and workers to be replaced.
MAX_OUTAGE_S = 600
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.5, 15
# No new row is started while this many wait to be tried again, or while this much is held.
_MAX_BACKING_OFF = 32
_MAX_HELD_BYTES = 64 << 20
# Timers are not exact, so starts may catch up by this much.
_PACING_SLACK_S = 0.005

# Is given a row, its response and its error.
Record = Callable[[Row, Json | None, Json | None], None]


@dataclass
class _Attempt:
    row: Row
    tries: int = 0
    failures: int = 0
    due_s: float = 0


class Sender:
    def __init__(self, client: Client, window: Window, record: Record) -> None:
        self.in_flight = 0
        # Why the last request has to be sent again. It is empty once another has succeeded.
        self.obstacle = ""
        self._client = client
        self._window = window
        self._record = record
        self._backing_off: list[_Attempt] = []
        self._held_bytes = 0
        self._outage_began_s: float | None = None
        self._changed = asyncio.Event()

    async def send_all(self, rows: Iterator[Row]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                start_s = monotonic()
                while attempt := await self._next_attempt(rows):
                    self.in_flight += 1
                    tasks.create_task(self._send(attempt))
                    start_s = max(start_s + self._window.gap_s, monotonic() - _PACING_SLACK_S)
                    await asyncio.sleep(start_s - monotonic())
        except* SetupError as errors:
            raise errors.exceptions[0] from None

    async def _next_attempt(self, rows: Iterator[Row]) -> _Attempt | None:
        """Waits for room in the window. Returns None when every row has its result."""
        while True:
            self._changed.clear()
            wait_s = None
            if self.in_flight < self._window.size:
                if self._backing_off and (wait_s := self._backing_off[0].due_s - monotonic()) <= 0:
                    return self._backing_off.pop(0)
                if row := self._take_row(rows):
                    return _Attempt(row)
                if not self.in_flight and not self._backing_off:
                    return None
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._changed.wait()

    def _take_row(self, rows: Iterator[Row]) -> Row | None:
        if len(self._backing_off) < _MAX_BACKING_OFF and self._held_bytes < _MAX_HELD_BYTES:
            for row in rows:
                if row.problem is None:
                    self._held_bytes += len(row.body)
                    return row
                self._record(row, None, {"code": "invalid_row", "message": row.problem})
        return None

    async def _send(self, attempt: _Attempt) -> None:
        sent_s = monotonic()
        answer = await self._client.send(attempt.row)
        self._check_for_outage(answer)
        attempt.failures += answer.kind == "failed"
        if answer.error is None:
            self.obstacle = ""
            latency_s = monotonic() - sent_s
            self._window.note_reply(latency_s, answer.queue_s, answer.prefill_s, self.in_flight)
        if answer.kind == "final" or attempt.failures >= MAX_FAILURES:
            self._held_bytes -= len(attempt.row.body)
            self._record(attempt.row, answer.response, answer.error)
        else:
            self._window.note_refusal(sent_s, monotonic())
            self._back_off(attempt, answer)
        self.in_flight -= 1
        self._changed.set()

    def _back_off(self, attempt: _Attempt, answer: Answer) -> None:
        self.obstacle = str((answer.error or {}).get("message"))
        backoff_s = min(_FIRST_BACKOFF_S * 2 ** min(attempt.tries, 16), _MAX_BACKOFF_S)
        attempt.tries += 1
        # With jitter, so that requests that were refused together do not return together.
        attempt.due_s = monotonic() + max(backoff_s, answer.retry_after_s) * random.uniform(1, 1.5)
        insort(self._backing_off, attempt, key=lambda each: each.due_s)

    def _check_for_outage(self, answer: Answer) -> None:
        if answer.kind != "unavailable":
            self._outage_began_s = None
        elif self._outage_began_s is None:
            self._outage_began_s = monotonic()
        elif monotonic() - self._outage_began_s > MAX_OUTAGE_S:
            raise SetupError(
                f"the cluster has been unavailable for {MAX_OUTAGE_S} s ({self.obstacle}); "
                "run the command again to resume"
            )
