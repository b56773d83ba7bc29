"""The requests to send, from a trace or a synthetic workload, and the load to apply."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from cluster.tools.traffic.request import Request
from cluster.tools.traffic.trace_file import read_trace
from cluster.tools.traffic.trace_row import TimeUnit
from cluster.tools.traffic.workloads import Workload
from protocol.errors import SetupError
from router.settings import SloSettings

# How much of a described workload is sent, unless a number of requests is given.
_RUN_S = 30
_ROUNDS = 8
_LEAST_REQUESTS = 32
_MOST_REQUESTS = 100_000
# A longer run almost certainly comes from a mistyped rate.
_LONGEST_RUN_S = 14 * 24 * 3600


@dataclass(frozen=True)
class Load:
    """At most one field is set. With none, a trace is replayed at its recorded rate."""

    rate_rps: float | None = None
    rate_scale: float | None = None
    concurrency: int | None = None

    def __str__(self) -> str:
        if self.concurrency:
            return f"concurrency {self.concurrency}"
        return f"{self.rate_rps:g} req/s" if self.rate_rps else f"rate x{self.rate_scale or 1:g}"

    def details(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Traffic:
    source: Path | Workload
    # How many requests to send. A trace is cut off after this many.
    most_requests: int | None = None
    # Of a trace's timestamps. None leaves it to the format.
    time_unit: TimeUnit | None = None
    # What reading `sample` found doubtful.
    warnings: list[str] = field(default_factory=list, init=False)

    def __str__(self) -> str:
        if isinstance(self.source, Workload):
            return str(self.source)
        return f"{self.source.name}, {len(self.sample):,} requests"

    @cached_property
    def sample(self) -> list[Request]:
        """Requests that cover every prompt and output length in this traffic."""
        if isinstance(self.source, Workload):
            return self.source.sample()
        return read_trace(self.source, self.most_requests, self.time_unit, self.warnings.append)

    @property
    def typical(self) -> Workload:
        """The workload itself, or one with the trace's mean lengths."""
        if isinstance(self.source, Workload):
            return self.source
        return Workload(
            round(fmean(each.prompt_tokens for each in self.sample)),
            round(fmean(each.output_tokens for each in self.sample)),
        )

    def requests(self, load: Load) -> list[Request]:
        if isinstance(self.source, Workload):
            run_s = _RUN_S + self.source.ramp_up_s
            usual = load.concurrency * _ROUNDS if load.concurrency else (load.rate_rps or 0) * run_s
            count = self.most_requests or round(min(max(usual, _LEAST_REQUESTS), _MOST_REQUESTS))
            requests = self.source.requests(count, load.rate_rps or 1)
        else:
            scale = load.rate_scale or 1
            if load.rate_rps and self.sample[-1].at_s:
                scale = load.rate_rps * self.sample[-1].at_s / len(self.sample)
            requests = [request.at(request.at_s / scale) for request in self.sample]
            if load.rate_rps and not self.sample[-1].at_s:
                requests = [each.at(at / load.rate_rps) for at, each in enumerate(requests)]
        if not load.concurrency and requests[-1].at_s > _LONGEST_RUN_S:
            raise SetupError(f"at {load} the requests would take over two weeks to arrive")
        return requests


def describe_objectives(slo: SloSettings) -> str:
    first_token = [
        *([f"{slo.ttft_ms:g} ms"] if slo.ttft_ms else []),
        *([f"{slo.ttft_slowdown:g} times its unloaded time"] if slo.ttft_slowdown else []),
    ]
    objectives = [
        *([f"TTFT within {' or '.join(first_token)}"] if first_token else []),
        *([f"TPOT within {slo.tpot_ms:g} ms"] if slo.tpot_ms else []),
    ]
    return f"SLOs: {'; '.join(objectives) or 'none, so every completed request meets them'}"
