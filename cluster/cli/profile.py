"""`baton profile`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import (
    ConfigOption,
)
from cluster.console import note


def profile(
    config_file: ConfigOption = None,
    pool: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=(
                "The pool whose engine settings to measure. Default: the last pool in the "
                "configuration."
            ),
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the profile to this file. Default: standard output.",
        ),
    ] = None,
) -> None:
    """Measure the engine's prefill and decode step times on this machine.

    The result is a timing profile, which `baton plan` and the sim engine read.
    """
    from cluster.config.file import read_config
    from cluster.config.profiles import format_profile
    from cluster.tools.profiler import measure_profile
    from cluster.tools.report.output import check_writable, write_file

    check_writable(output)
    with _library_output_on_stderr():
        text = format_profile(measure_profile(read_config(config_file), pool, note))
    if output is None:
        print(text, end="")
    else:
        write_file(output, text)


@contextmanager
def _library_output_on_stderr() -> Iterator[None]:
    """TensorRT-LLM and its rank processes log to standard output, where the profile goes."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
