"""`baton bench`."""

import os
from typing import Annotated

import typer

from cluster.cli.options import (
    HtmlOption,
    JsonOption,
    RequestsOption,
    TimeUnitOption,
    TraceOption,
    WorkloadOption,
    choose_loads,
    choose_traffic,
)


def bench(
    url: Annotated[
        str, typer.Option(metavar="URL", help="The URL of the server to measure.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The model to request. Default: the first in the server's /v1/models.",
        ),
    ] = None,
    trace: TraceOption = None,
    time_unit: TimeUnitOption = None,
    workload: WorkloadOption = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RATE",
            help="Request rates in requests/s, such as 2,4,8. Each value is one run.",
        ),
    ] = None,
    rate_scale: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FACTOR",
            help=(
                "Multiples of the trace's recorded rate, such as 1,2,4. Each value is one run. "
                "Default: 1."
            ),
        ),
    ] = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N",
            help=(
                "Numbers of requests to keep in flight. Each value is one run. Default: 1,8,64 "
                "for a synthetic workload."
            ),
        ),
    ] = None,
    requests: RequestsOption = None,
    ttft_ms: Annotated[
        float | None,
        typer.Option(
            metavar="MS",
            min=0,
            help="The SLO for time to first token (TTFT), in ms. Default: none.",
        ),
    ] = None,
    tpot_ms: Annotated[
        float | None,
        typer.Option(
            metavar="MS",
            min=0,
            help="The SLO for time per output token (TPOT), in ms. Default: none.",
        ),
    ] = None,
    token_ids: Annotated[
        bool,
        typer.Option(
            "--token-ids",
            help=(
                "Send prompts as token ids to /v1/completions, so that their lengths are exact. "
                "Default: send words to /v1/chat/completions."
            ),
        ),
    ] = False,
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Measure the TTFT, TPOT and goodput of any OpenAI-compatible server.

    Goodput is the rate of requests that meet the SLOs (--ttft-ms and --tpot-ms).

    Give at most one of --rate, --rate-scale and --concurrency.

    If the server needs an API key, set OPENAI_API_KEY.
    """
    from cluster.tools.bench import sweep
    from cluster.tools.report.output import check_writable, show
    from router.settings import SloSettings

    check_writable(html)
    loads = choose_loads(trace is not None, rate, rate_scale, concurrency)
    report = sweep.bench(
        sweep.Target(url, model, os.environ.get("OPENAI_API_KEY"), token_ids),
        choose_traffic(trace, workload, requests, time_unit),
        loads or choose_loads(False, None, None, ["1,8,64"]),
        SloSettings(ttft_ms=ttft_ms or None, tpot_ms=tpot_ms or None),
    )
    show(report, as_json=as_json, html_file=html)
    if not any(run.summary.completed for run in report.runs):
        raise typer.Exit(1)
