"""`baton serve`."""

from typing import Annotated

import typer

from cluster.cli.options import (
    ConfigOption,
)
from worker.engines.registry import engine_choices


def serve(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    config_file: ConfigOption = None,
    engine: Annotated[
        str | None, typer.Option(help=f"The inference engine: {', '.join(engine_choices())}.")
    ] = None,
    prefill: Annotated[int | None, typer.Option(help="How many prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(help="How many decode workers.")] = None,
    split: Annotated[str | None, typer.Option(help="auto, always or never.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.")] = None,
    address: Annotated[
        str | None, typer.Option(metavar="RAY", help="Deploy to this Ray: auto or HOST:PORT.")
    ] = None,
    wait: Annotated[
        int, typer.Option(min=0, help="With --address: seconds to wait for workers.")
    ] = 30,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would start or change, and stop there.")
    ] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes",
            "-y",
            help="With --address: replace the model or remove authentication without asking.",
        ),
    ] = False,
) -> None:
    """Start a cluster on this machine, or deploy to a running one. Flags win over the file."""
    from cluster.config.file import override, read_config

    config = override(
        read_config(config_file),
        keys={"model": model, "engine": engine},
        router={"split": split, "host": host, "port": port},
        workers={"prefill": prefill, "decode": decode},
    )
    if address is None:
        from cluster.embedded import launcher

        launcher.serve(config, dry_run=dry_run)
    else:
        from cluster.ray import remote

        remote.serve(config, address, wait, dry_run=dry_run, yes=yes)
