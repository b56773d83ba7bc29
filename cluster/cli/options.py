"""Command-line options that several subcommands share, and their checks."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from protocol.errors import SetupError

if TYPE_CHECKING:
    from cluster.tools.traffic.traffic import Load, Traffic

ConfigOption = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="The configuration file.")
]
TraceOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Requests to replay, in Mooncake's format.")
]
WorkloadOption = Annotated[
    str | None, typer.Option(help="chat (the default), rag, long, short, or IN/OUT[/SHARED].")
]
RequestsOption = Annotated[int | None, typer.Option(min=1, max=1_000_000, help="How many to send.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
HtmlOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")
]


def positive_numbers(flag: str, values: Sequence[str] | None) -> list[float]:
    """From a flag that is repeated, or has commas."""
    numbers = []
    for text in (each for value in values or [] for each in value.split(",")):
        try:
            numbers.append(float(text))
        except ValueError:
            numbers.append(math.nan)
        if not 1e-9 <= numbers[-1] <= 1e9:
            raise SetupError(f"{flag} takes positive numbers, and {text!r} is not one")
    return numbers


def choose_traffic(trace: Path | None, workload: str | None, requests: int | None) -> "Traffic":
    from cluster.tools.traffic.traffic import Traffic
    from cluster.tools.traffic.workloads import parse_workload

    if trace and workload:
        raise SetupError("give either --trace or --workload, not both")
    traffic = Traffic(trace or parse_workload(workload or "chat"), requests)
    # A broken trace is told of now, and from this process.
    _ = traffic.sample
    return traffic


def choose_loads(
    is_trace: bool,
    rates: Sequence[str] | None,
    rate_scales: Sequence[str] | None,
    concurrencies: Sequence[str] | None,
) -> list["Load"]:
    """Empty if a described workload was given no load."""
    from cluster.tools.traffic.traffic import Load

    if sum(map(bool, (rates, rate_scales, concurrencies))) > 1:
        raise SetupError("give only one of --rate, --rate-scale and --concurrency")
    if rate_scales and not is_trace:
        raise SetupError("--rate-scale needs --trace; a described workload takes --rate")
    streams = positive_numbers("--concurrency", concurrencies)
    if any(each % 1 for each in streams):
        raise SetupError("--concurrency takes whole numbers")
    loads = [
        *(Load(rate_rps=each) for each in positive_numbers("--rate", rates)),
        *(Load(rate_scale=each) for each in positive_numbers("--rate-scale", rate_scales)),
        *(Load(concurrency=int(each)) for each in streams),
    ]
    return loads or ([Load(rate_scale=1)] if is_trace else [])
