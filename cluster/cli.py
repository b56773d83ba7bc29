"""The `baton` command. Each subcommand imports what it needs, so that --help is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cluster.console import complain
from protocol.errors import SetupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigOption = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="The configuration file.")
]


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
    split: Annotated[str | None, typer.Option(help="always or never.")] = None,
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


def main() -> None:
    try:
        app()
    except SetupError as error:
        complain(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
