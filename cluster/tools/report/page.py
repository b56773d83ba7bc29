"""A report as one HTML file that needs no other, no script and no network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from cluster.tools.report.report import PERCENTILES, Report, Run, number

# More lines than this in one plot cannot be told apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c564b", "#777777")


@dataclass(frozen=True)
class _Plot:
    """Coordinates are percentages of the plot's area."""

    title: str
    lines: list[tuple[str, str]]
    ticks: list[tuple[float, str]]


def render_page(report: Report) -> str:
    plotted = _plotted(report)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = files("cluster.tools.report").joinpath("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        report=report,
        rows=[run.cells() for run in report.runs],
        number=number,
        most_goodput=max((run.summary.goodput_rps for run in report.runs), default=0) or 1,
        legend=list(zip(_COLOURS, plotted, strict=False)),
        plots=[
            _latency_plot("TTFT", [run.ttft_curve_ms for run in plotted]),
            _latency_plot("TPOT", [run.tpot_curve_ms for run in plotted]),
        ],
    )


def _plotted(report: Report) -> list[Run]:
    """The chosen run, and then those with the most goodput, per dollar if they have a price."""

    def rank(run: Run) -> tuple[bool, float]:
        value = run.summary.goodput_rps / run.details.get("usd_per_hour", 1)
        return run is not report.best, -value

    best = sorted(report.runs, key=rank)[: len(_COLOURS)]
    return [run for run in report.runs if any(run is each for each in best)]


def _latency_plot(title: str, curves_ms: Sequence[Sequence[float]]) -> _Plot:
    """The share of requests within each latency, on a logarithmic axis."""
    logs = [[math.log10(max(value, 0.01)) for value in curve] for curve in curves_ms]
    values = [value for curve in logs for value in curve] or [0]
    low, high = min(values) - 0.05, max(values) + 0.05
    multiples = (1,) if high - low > 2.5 else (1, 2, 5) if high - low > 0.7 else range(1, 10)

    def x(log_ms: float) -> float:
        return round(100 * (log_ms - low) / (high - low), 2)

    ticks = [
        (x(math.log10(ms)), number(ms))
        for power in range(math.floor(low), math.ceil(high))
        for ms in (each * 10.0**power for each in multiples)
        if low <= math.log10(ms) <= high
    ]
    lines = [
        (colour, " ".join(f"{x(v)},{100 - p}" for v, p in zip(curve, PERCENTILES, strict=False)))
        for colour, curve in zip(_COLOURS, logs, strict=False)
    ]
    return _Plot(title, lines, ticks)
