"""The `baton` command."""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from cluster.cli.batch import batch
from cluster.cli.bench import bench
from cluster.cli.doctor import doctor
from cluster.cli.drain import drain
from cluster.cli.inspect import inspect
from cluster.cli.plan import plan
from cluster.cli.profile import profile
from cluster.cli.quantize import quantize
from cluster.cli.render import render
from cluster.cli.serve import ServeCommand, serve
from cluster.cli.status import status
from cluster.cli.verify import verify
from cluster.console import complain, say
from protocol.errors import SetupError

app = typer.Typer(
    help="Disaggregated LLM serving on Ray Serve, with KV-cache-aware routing.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(cls=ServeCommand)(serve)
for command in (
    status,
    drain,
    doctor,
    inspect,
    render,
    plan,
    profile,
    bench,
    batch,
    verify,
    quantize,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"baton {metadata.version('baton-serve')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Declares the options that come before a subcommand."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show is no reason to lose a report.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except SetupError as error:
        complain(error)
        sys.exit(1)
