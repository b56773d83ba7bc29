"""`baton batch`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from cluster.console import note, say

_SOME_ROWS_FAILED = 3
_INTERRUPTED = 130


def batch(
    input_file: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="A JSONL file in OpenAI's batch format, which may be gzipped."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The JSONL file for the results. Rows that it already has are not sent again.",
        ),
    ],
    url: Annotated[
        str, typer.Option(metavar="URL", help="The URL of the cluster's API.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Send every row to this model. Default: the one that it names."
        ),
    ] = None,
    max_concurrency: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=1,
            help="The most requests in flight. Below this, the number follows the load.",
        ),
    ] = 4096,
) -> None:
    """Run a file of requests against a cluster, at a priority below interactive traffic.

    To resume after an interruption, run the same command again.

    Exits with 0 if every row succeeded, 3 if some rows failed, and 1 if the run could not finish.

    If the cluster has tenants, set OPENAI_API_KEY.
    """
    import asyncio

    from cluster.tools.batch.run import run_batch

    key = os.environ.get("OPENAI_API_KEY", "")
    try:
        progress = asyncio.run(
            run_batch(input_file, output, url, key, model=model, max_concurrency=max_concurrency)
        )
    except KeyboardInterrupt:
        note("Interrupted. Run the same command again to resume.")
        raise typer.Exit(_INTERRUPTED) from None
    say(progress.summary())
    if progress.failed_rows:
        say(f"In {output}, each row that failed has an error with its cause and its input line.")
        raise typer.Exit(_SOME_ROWS_FAILED)
