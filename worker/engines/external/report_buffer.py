"""Gathers what the orders of one step produce into one report."""

import asyncio
import time
from collections.abc import Callable

from worker.engines.interface import Report


class ReportBuffer:
    """The library wakes every order of a step in the same turn of the event loop."""

    def __init__(self, send: Callable[[Report], None]) -> None:
        self.last_output_s = time.monotonic()
        self._send = send
        self._report: Report | None = None

    def report(self) -> Report:
        """The report to add to. It goes out, empty or not, in the loop's next turn."""
        if self._report is None:
            self._report = Report()
            asyncio.get_running_loop().call_soon(self._flush, self._report)
        return self._report

    def retract(self, order_id: int) -> None:
        """Take back what has not gone out of a cancelled order."""
        report = self.report()
        report.starts = [each for each in report.starts if each.order_id != order_id]
        report.tokens = [each for each in report.tokens if each[0] != order_id]
        report.endings = [each for each in report.endings if each.order_id != order_id]

    def _flush(self, report: Report) -> None:
        self._report = None
        if report.tokens or report.endings:
            self.last_output_s = time.monotonic()
        self._send(report)
