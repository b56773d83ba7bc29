"""The `baton` command. Each subcommand imports what it needs, so that --help is instant."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from cluster.console import complain, note
from cluster.options import (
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

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def baton() -> None:
    """Serve an LLM with prefill and decode on separate workers."""


@app.command()
def serve(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    config_file: ConfigOption = None,
    engine: Annotated[str | None, typer.Option(help="auto, trtllm, builtin or sim.")] = None,
    prefill: Annotated[int | None, typer.Option(help="How many prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(help="How many decode workers.")] = None,
    split: Annotated[str | None, typer.Option(help="auto, always or never.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.")] = None,
) -> None:
    """Start a cluster on this machine. Flags win over the file."""
    from cluster.config_file import override, read_config
    from cluster.embedded import launcher

    config = override(
        read_config(config_file),
        keys={"model": model, "engine": engine},
        router={"split": split, "host": host, "port": port},
        workers={"prefill": prefill, "decode": decode},
    )
    launcher.serve(config)


@app.command()
def doctor(config_file: ConfigOption = None) -> None:
    """Check this machine against the configuration, and say how to mend what is wrong."""
    from cluster.config_file import read_config
    from cluster.doctor.report import run_doctor

    if not run_doctor(read_config(config_file)):
        raise typer.Exit(1)


@app.command()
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
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Simulate the configured cluster under a workload, or find the best one for it."""
    from cluster.config_file import read_config
    from cluster.plan import planner
    from cluster.plan.advice import Prices
    from cluster.report.output import check_writable, show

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
    )
    show(planner.plan(question), as_json=as_json, html_file=html)


@app.command()
def profile(
    config_file: ConfigOption = None,
    pool: Annotated[
        str | None, typer.Option(help="Whose worker to time. Default: the last.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: print it.")
    ] = None,
) -> None:
    """Time the configured engine on this machine, for `baton plan` and the sim engine."""
    from cluster.config_file import read_config
    from cluster.profiler import measure_profile
    from cluster.profiles import format_profile
    from cluster.report.output import check_writable, write_file

    check_writable(output)
    text = format_profile(measure_profile(read_config(config_file), pool, note))
    if output is None:
        print(text, end="")
    else:
        write_file(output, text)


@app.command()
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
    from cluster.bench import sweep
    from cluster.report.output import check_writable, show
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


def main() -> None:
    try:
        app()
    except SetupError as error:
        complain(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
