"""The `baton` command."""

import io
import sys

import typer

from cluster.commands.bench import bench
from cluster.commands.doctor import doctor
from cluster.commands.plan import plan
from cluster.commands.profile import profile
from cluster.commands.render import render
from cluster.commands.serve import serve
from cluster.commands.status import status
from cluster.commands.verify import verify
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


if __name__ == "__main__":
    main()
