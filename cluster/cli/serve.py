"""`baton serve`."""

from typing import Annotated

import typer

from cluster.cli.options import (
    ChatTemplateOption,
    ConfigOption,
)
from worker.engines.registry import engine_choices


def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            help=(
                "A Hugging Face model id or a local folder. Default: "
                "HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        ),
    ] = None,
    config_file: ConfigOption = None,
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"The inference engine: {', '.join(engine_choices())}. Default: auto.",
        ),
    ] = None,
    chat_template: ChatTemplateOption = None,
    prefill: Annotated[
        int | None, typer.Option(metavar="N", help="The number of prefill workers. Default: 1.")
    ] = None,
    decode: Annotated[
        int | None, typer.Option(metavar="N", help="The number of decode workers. Default: 1.")
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN",
            help=(
                "When to disaggregate a request, running its prefill and decode on different "
                "workers: always, never, or auto to decide for each request. Default: auto."
            ),
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="HOST", help="The address that the API listens on. Default: 127.0.0.1."
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="PORT", help="The port that the API listens on. Default: 8000."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="RAY",
            help=(
                "Deploy to a running Ray cluster, given as auto or HOST:PORT. Default: start a "
                "cluster on this machine."
            ),
        ),
    ] = None,
    wait: Annotated[
        int,
        typer.Option(
            metavar="S",
            min=0,
            help="With --address, the seconds to wait for the workers to become ready.",
        ),
    ] = 30,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would start or change, then exit.")
    ] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes",
            "-y",
            help=(
                "With --address, do not ask before replacing the model or removing authentication."
            ),
        ),
    ] = False,
) -> None:
    """Serve a model through an OpenAI-compatible API.

    Starts a cluster on this machine, or deploys to a Ray cluster with --address.

    Flags override the configuration file, which overrides the defaults below.
    """
    from cluster.config.file import override, read_config

    config = override(
        read_config(config_file),
        keys={"model": model, "engine": engine, "chat_template": chat_template},
        router={"split": split, "host": host, "port": port},
        workers={"prefill": prefill, "decode": decode},
    )
    if address is None:
        from cluster.embedded import launcher

        launcher.serve(config, dry_run=dry_run)
    else:
        from cluster.ray import remote

        remote.serve(config, address, wait, dry_run=dry_run, yes=yes)
