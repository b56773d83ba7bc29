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
        str | None, typer.Option(help="Requests a second. A workload's default: the most it can.")
    ] = None,
    rate_scale: Annotated[str | None, typer.Option(help="Times the trace's own rate.")] = None,
    concurrency: Annotated[str | None, typer.Option(help="Requests at a time.")] = None,
    requests: RequestsOption = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Search the layouts of this many GPUs.")
    ] = None,
    profile: Annotated[
        list[str] | None, typer.Option(help="A kind of GPU to try: a profile's name or file.")
    ] = None,
    price: Annotated[
        list[str] | None, typer.Option(help="Dollars a GPU-hour: one, or one for each --profile.")
    ] = None,
    link: Annotated[list[str] | None, typer.Option(help="Link speeds to try, in GB/s.")] = None,
    cold_start: Annotated[
        int, typer.Option(min=0, max=86_400, help="Seconds until a worker that is added is ready.")
    ] = 90,
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Simulate the configured cluster under a workload, or find the best one for it."""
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
    show(planner.plan(question), as_json=as_json, html_file=html)
