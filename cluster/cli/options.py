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
    Path | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        help="The YAML configuration file. Default: the built-in settings.",
    ),
]
ChatTemplateOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="A Jinja chat template to use. Default: the model's own template."
    ),
]
TraceOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help=(
            "Replay the requests of this trace instead of a synthetic workload. It may be JSONL in "
            "Mooncake's or Bailian's format, or CSV in Azure's or BurstGPT's."
        ),
    ),
]
TimeUnitOption = Annotated[
    str | None,
    typer.Option(
        metavar="UNIT",
        help=(
            "The unit of the trace's timestamps: s, ms, us or ns. Default: s for Bailian and "
            "BurstGPT, and otherwise ms."
        ),
    ),
]
WorkloadOption = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC",
        help=(
            "A synthetic workload, as prompt/output lengths in tokens (4k/256), with an optional "
            "shared prefix (16k/512/14k). Presets: chat (4k/256), rag (16k/512/14k), long "
            "(32k/256), short (512/128) and agent (conversations that grow, with pauses for "
            "tools). Default: chat."
        ),
    ),
]
RequestsOption = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        max=1_000_000,
        help=(
            "The number of requests in each run. Default: the whole trace, or a number that "
            "suits the rate or concurrency."
        ),
    ),
]
ClusterUrlOption = Annotated[str, typer.Option(metavar="URL", help="The URL of the cluster's API.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
HtmlOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Also write the report to this HTML file, with latency plots."
    ),
]


def positive_numbers(flag: str, values: Sequence[str] | None) -> list[float]:
    """Parse a flag that may be repeated, or may list values with commas."""
    numbers = []
    for text in (each for value in values or [] for each in value.split(",")):
        try:
            numbers.append(float(text))
        except ValueError:
            numbers.append(math.nan)
        if not 1e-9 <= numbers[-1] <= 1e9:
            raise SetupError(f"{flag} takes positive numbers, and {text!r} is not one")
    return numbers


def choose_traffic(
    trace: Path | None, workload: str | None, requests: int | None, time_unit: str | None
) -> "Traffic":
    from cluster.tools.traffic.trace_time import parse_time_unit
    from cluster.tools.traffic.traffic import Traffic
    from cluster.tools.traffic.workloads import parse_workload

    if trace and workload:
        raise SetupError("give either --trace or --workload, not both")
    if time_unit and not trace:
        raise SetupError("--time-unit needs --trace")
    unit = parse_time_unit(time_unit) if time_unit else None
    traffic = Traffic(trace or parse_workload(workload or "chat"), requests, unit)
    # Read the trace now, so that this process reports a broken file before any run starts.
    _ = traffic.sample
    return traffic


def choose_loads(
    is_trace: bool,
    rates: Sequence[str] | None,
    rate_scales: Sequence[str] | None,
    concurrencies: Sequence[str] | None,
) -> list["Load"]:
    """The loads to run. Empty if a synthetic workload was given no rate or concurrency."""
    from cluster.tools.traffic.traffic import Load

    if sum(map(bool, (rates, rate_scales, concurrencies))) > 1:
        raise SetupError("give only one of --rate, --rate-scale and --concurrency")
    if rate_scales and not is_trace:
        raise SetupError("--rate-scale needs --trace; for a synthetic workload, use --rate")
    streams = positive_numbers("--concurrency", concurrencies)
    if any(each % 1 for each in streams):
        raise SetupError("--concurrency takes whole numbers")
    loads = [
        *(Load(rate_rps=each) for each in positive_numbers("--rate", rates)),
        *(Load(rate_scale=each) for each in positive_numbers("--rate-scale", rate_scales)),
        *(Load(concurrency=int(each)) for each in streams),
    ]
    return loads or ([Load(rate_scale=1)] if is_trace else [])
