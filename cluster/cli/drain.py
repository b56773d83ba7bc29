"""`baton drain`."""

import os
from typing import Annotated

import typer

from cluster.cli.options import ClusterUrlOption


def drain(
    worker: Annotated[str, typer.Argument(help="The worker's id, as `baton status` shows it.")],
    url: ClusterUrlOption = "http://127.0.0.1:8000",
    wait: Annotated[
        int,
        typer.Option(
            metavar="S",
            min=0,
            help="The seconds to wait for the replacement to be ready. With 0, do not wait.",
        ),
    ] = 1200,
    force: Annotated[
        bool, typer.Option("--force", help="Drain it even if it is its model's only ready worker.")
    ] = False,
) -> None:
    """Move a worker's streams to other workers, and replace it with a new process.

    If the cluster has tenants, set OPENAI_API_KEY to an admin key.
    """
    from cluster.tools.drain import drain_worker
    from cluster.tools.status.source import Source

    drain_worker(Source(url, os.environ.get("OPENAI_API_KEY", "")), worker, wait, force=force)
