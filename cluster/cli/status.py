"""`baton status`."""

import os
from typing import Annotated

import typer

from cluster.cli.options import JsonOption


def status(
    url: Annotated[str, typer.Option(help="The cluster's API.")] = "http://127.0.0.1:8000",
    as_json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
) -> None:
    """Show pools, workers and scaling. With tenants, put an admin's key in OPENAI_API_KEY."""
    from cluster.tools.status.output import show_once, show_until_stopped
    from cluster.tools.status.source import Source

    source = Source(url, os.environ.get("OPENAI_API_KEY", ""))
    (show_until_stopped if watch else show_once)(source, as_json=as_json)
