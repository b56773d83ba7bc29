"""A report's content."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from cluster.tools.traffic.request import Outcome
from cluster.tools.traffic.summary import Summary, summarise

# Where latencies are sampled for plotting.
PERCENTILES = (*range(1, 100, 2), 99.5)


@dataclass
class Run:
    label: str
    summary: Summary
    ttft_curve_ms: list[float]
    tpot_curve_ms: list[float]
    # What was run, and what it costs. In JSON these come beside the summary's keys.
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        label: str,
        outcomes: Sequence[Outcome],
        tpot_objective_ms: float | None,
        offered_rps: float | None = None,
    ) -> "Run":
        done = [each for each in outcomes if each.status == "completed"]
        return cls(
            label,
            summarise(outcomes, tpot_objective_ms, offered_rps),
            _curve_ms([each.ttft_s for each in done]),
            _curve_ms([each.tpot_s for each in done if each.tpot_s is not None]),
        )

    def cells(self) -> dict[str, str]:
        """Its row of the table, by column."""
        summary = self.summary
        ttft, tpot = summary.ttft_ms, summary.tpot_ms
        cells = {
            "": self.label,
            "req/s": number(summary.offered_rps),
            "goodput": number(summary.goodput_rps),
            "SLO met": f"{summary.slo_attainment:.1%}",
            "refused": f"{summary.rejected:,}",
            "failed": f"{summary.failed:,}",
            "TTFT ms p50/p99": f"{number(ttft.p50)} / {number(ttft.p99)}",
            "TPOT ms p50/p99": f"{number(tpot.p50)} / {number(tpot.p99)}",
            "out tok/s": number(summary.output_tokens_per_s),
            "cache hit": f"{summary.hit_rate:.1%}",
            "split": "-" if summary.split_rate is None else f"{summary.split_rate:.0%}",
        }
        if "usd_per_million_tokens" in self.details:
            cells["$/M tok"] = number(self.details["usd_per_million_tokens"])
            cells["step times"] = self.details["step_times"]
        return cells


@dataclass
class Report:
    title: str
    notes: list[str]
    runs: list[Run]
    conclusion: str = ""
    # The configuration file to use.
    config_yaml: str | None = None
    # More keys for the JSON document.
    details: dict[str, Any] = field(default_factory=dict)
    # What a reader must know before the conclusion.
    warnings: list[str] = field(default_factory=list)
    # The run that the conclusion chooses.
    best: Run | None = None

    def to_json(self) -> str:
        runs = [
            {"label": run.label} | run.details | msgspec.to_builtins(run.summary)
            for run in self.runs
        ]
        document = {
            "warnings": self.warnings,
            "conclusion": self.conclusion,
            "runs": runs,
            **self.details,
            "notes": self.notes,
        }
        return msgspec.json.format(msgspec.json.encode(document), indent=2).decode()


def number(value: float | None) -> str:
    """Three significant digits or more, and never an exponent."""
    if value is None:
        return "-"
    if value >= 99.95 or not value:
        return f"{value:,.0f}"
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _curve_ms(seconds: Sequence[float]) -> list[float]:
    return (np.percentile(seconds, PERCENTILES) * 1e3).tolist() if seconds else []
