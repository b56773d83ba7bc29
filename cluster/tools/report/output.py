"""Shows a report, and the progress towards it."""

import sys
import time
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from cluster.tools.report.page import render_page
from cluster.tools.report.report import Report
from protocol.errors import SetupError

_TERMINAL_INTERVAL_S = 0.5
_LOG_INTERVAL_S = 5


class Progress:
    """On standard error, and only once a run has proved long."""

    def __init__(self, what: str, total: int) -> None:
        self.total = total
        self._what = what
        self._done = 0
        self._interval_s = _TERMINAL_INTERVAL_S if sys.stderr.isatty() else _LOG_INTERVAL_S
        self._next_s = time.monotonic() + self._interval_s

    def advance(self, count: int = 1) -> None:
        self._done += count
        if time.monotonic() >= self._next_s:
            self._next_s = time.monotonic() + self._interval_s
            line = f"{self._what}: {self._done:,} of {self.total:,}"
            print(
                f"\x1b[K{line}\r" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr
            )


def check_writable(path: Path | None) -> None:
    """Before a long run, and without touching a file that is there."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise SetupError(f"cannot write {path}: {cause}")


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def show(report: Report, *, as_json: bool, html_file: Path | None) -> None:
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    if as_json:
        print(report.to_json())
    else:
        _print_table(report)
    if html_file is not None:
        write_file(html_file, render_page(report))


def _print_table(report: Report) -> None:
    for warning in report.warnings:
        print(f"Warning: {warning}\n")
    if report.conclusion:
        print(f"{report.conclusion}\n")
    if report.config_yaml:
        print(report.config_yaml)
    print(report.title, *report.notes, sep="\n")
    if report.runs:
        rows = [run.cells() for run in report.runs]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name in rows[0]:
            heading = name.replace(" ms ", " ms\n")
            table.add_column(heading, justify="right" if name else "left", no_wrap=True)
        for run, row in zip(report.runs, rows, strict=True):
            if report.best:
                row[""] = f"{'*' if run is report.best else ' '} {run.label}"
            table.add_row(*row.values())
        # As wide as it needs: a narrow terminal wraps lines, where rich would cut figures short.
        Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
    for run in report.runs:
        for error, count in run.summary.errors.items():
            print(f"{run.label}: {count:,} x {error}")
    if report.best:
        print("* The recommended layout.")
