"""The `baton` command."""

import io
import sys

import typer

from cluster.cli.bench import bench
from cluster.cli.doctor import doctor
from cluster.cli.plan import plan
from cluster.cli.profile import profile
from cluster.cli.render import render
from cluster.cli.serve import serve
from cluster.cli.status import status
from cluster.cli.verify import verify
from cluster.console import complain
from protocol.errors import SetupError

app = typer.Typer(
    help="Serve an LLM with prefill and decode on separate workers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (serve, status, doctor, render, plan, profile, bench, verify):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show is no reason to lose a report.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except SetupError as error:
        complain(error)
        sys.exit(1)
