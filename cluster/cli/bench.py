"""`baton bench`."""

import os
from typing import Annotated

import typer

from cluster.cli.options import (
    HtmlOption,
    JsonOption,
    RequestsOption,
    TraceOption,
    WorkloadOption,
    choose_loads,
    choose_traffic,
)


def bench(
    url: Annotated[str, typer.Option(help="An OpenAI endpoint.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the first that it lists.")] = None,
    trace: TraceOption = None,
    workload: WorkloadOption = None,
    rate: Annotated[list[str] | None, typer.Option(help="Requests a second: 2,4,8.")] = None,
    rate_scale: Annotated[
        list[str] | None, typer.Option(help="Times the trace's own rate.")
    ] = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(help="Requests at a time. A workload's default: 1,8,64.")
    ] = None,
    requests: RequestsOption = None,
    ttft_ms: Annotated[float | None, typer.Option(min=0, help="First-token objective.")] = None,
    tpot_ms: Annotated[float | None, typer.Option(min=0, help="Per-token objective.")] = None,
    token_ids: Annotated[
        bool, typer.Option("--token-ids", help="Send ids, for exact lengths, instead of words.")
    ] = False,
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Measure a running server. It sends OPENAI_API_KEY, if that is set."""
    from cluster.tools.bench import sweep
    from cluster.tools.report.output import check_writable, show
    from router.settings import SloSettings

    check_writable(html)
    loads = choose_loads(trace is not None, rate, rate_scale, concurrency)
    report = sweep.bench(
        sweep.Target(url, model, os.environ.get("OPENAI_API_KEY"), token_ids),
        choose_traffic(trace, workload, requests),
        loads or choose_loads(False, None, None, ["1,8,64"]),
        SloSettings(ttft_ms=ttft_ms or None, tpot_ms=tpot_ms or None),
    )
    show(report, as_json=as_json, html_file=html)
    if not any(run.summary.completed for run in report.runs):
        raise typer.Exit(1)
