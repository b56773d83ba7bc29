"""`baton plan`."""

from typing import Annotated

import typer

from cluster.cli.options import (
    ConfigOption,
    HtmlOption,
    JsonOption,
    RequestsOption,
    TraceOption,
    WorkloadOption,
    choose_loads,
    choose_traffic,
    positive_numbers,
)
from protocol.errors import SetupError


def plan(
    config_file: ConfigOption = None,
    trace: TraceOption = None,
    workload: WorkloadOption = None,
    rate: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help=(
                "The request rate, in requests/s. Default for a synthetic workload: search for "
                "the highest rate that meets the SLOs."
            ),
        ),
    ] = None,
    rate_scale: Annotated[
        str | None,
        typer.Option(
            metavar="FACTOR",
            help="Replay the trace at this multiple of its recorded rate. Default: 1.",
        ),
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Keep this many requests in flight, instead of sending at a rate."
        ),
    ] = None,
    requests: RequestsOption = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=1024,
            help=(
                "Find the best way to divide this many GPUs between prefill and decode. Default: "
                "simulate the configured pools."
            ),
        ),
    ] = None,
    profile: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE",
            help=(
                "The timing profile of a model on a GPU: a shipped profile's name, or a file "
                "from `baton profile`. Repeat it to compare GPUs. Default: the configured "
                "profiles."
            ),
        ),
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(
            metavar="USD",
            help=(
                "The price in US dollars per GPU-hour. Give one price, or one for each "
                "--profile. Default: 3."
            ),
        ),
    ] = None,
    link: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GB/S",
            help=(
                "Each worker's KV transfer bandwidth, in GB/s. Give several to compare them, "
                "such as 0.5,50. Default: 50."
            ),
        ),
    ] = None,
    cold_start: Annotated[
        int,
        typer.Option(
            metavar="S",
            min=0,
            max=86_400,
            help="The seconds that a new worker takes to become ready when a pool scales up.",
        ),
    ] = 90,
    model_rate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=RATES",
            help=(
                "For a configuration with `models`: one model's requests/s in each phase, such "
                "as chat=20,2. Repeat it for each model."
            ),
        ),
    ] = None,
    phase: Annotated[
        int,
        typer.Option(
            metavar="S", min=1, max=86_400, help="The length of each phase of --model-rate."
        ),
    ] = 600,
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Predict latency, goodput and cost by simulation, and size the pools.

    The simulation runs Baton's own router and scheduler, and needs no GPU.

    The SLOs for TTFT and TPOT come from `slo` in the configuration file.
    """
    from cluster.config.file import read_config
    from cluster.tools.plan import planner
    from cluster.tools.plan.advice import Prices
    from cluster.tools.report.output import check_writable, show

    check_writable(html)
    one_each = ([value] if value else None for value in (rate, rate_scale, concurrency))
    loads = choose_loads(trace is not None, *one_each)
    if len(loads) > 1:
        raise SetupError("baton plan takes one rate or concurrency at a time")
    if requests and not loads:
        raise SetupError("--requests needs --rate, --concurrency or --trace")
    question = planner.Question(
        config=read_config(config_file),
        traffic=choose_traffic(trace, workload, requests),
        load=loads[0] if loads else None,
        gpus=gpus,
        profiles=profile or [],
        links_gb_per_s=positive_numbers("--link", link) or [planner.DEFAULT_LINK_GB_PER_S],
        prices=Prices.given(profile or [], positive_numbers("--price", price)),
        cold_start_s=cold_start,
    )
    if question.config.models or model_rate:
        from cluster.tools.plan.several_models import plan_models

        report = plan_models(question, model_rate or [], phase)
    else:
        report = planner.plan(question)
    show(report, as_json=as_json, html_file=html)
