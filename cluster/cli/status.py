"""`baton status`."""

import os
from typing import Annotated

import typer

from cluster.cli.options import ClusterUrlOption, JsonOption


def status(
    url: ClusterUrlOption = "http://127.0.0.1:8000",
    as_json: JsonOption = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh every 2 seconds until interrupted.")
    ] = False,
) -> None:
    """Show a running cluster's latency, pools, workers and scaling decisions.

    If the cluster has tenants, set OPENAI_API_KEY to an admin key.
    """
    from cluster.tools.status.output import show_once, show_until_stopped
    from cluster.tools.status.source import Source

    source = Source(url, os.environ.get("OPENAI_API_KEY", ""))
    (show_until_stopped if watch else show_once)(source, as_json=as_json)
