"""`baton doctor`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import (
    ConfigOption,
)
from protocol.errors import SetupError


def doctor(
    config_file: ConfigOption = None,
    smoke: Annotated[
        bool,
        typer.Option(
            "--smoke",
            help=(
                "Also start one replica of each pool, and try a hand-off, cancellations, a cache "
                "hit, guided output and each adapter."
            ),
        ),
    ] = False,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help=(
                "With --smoke, where to write the report to attach to a bug. "
                "Default: baton-smoke-DATE-TIME.txt."
            ),
        ),
    ] = None,
    start_timeout: Annotated[
        int,
        typer.Option(
            metavar="S",
            min=1,
            help="With --smoke, the seconds to wait for a model to download and load.",
        ),
    ] = 1800,
) -> None:
    """Check that this machine can run the configuration, and suggest fixes.

    Exits with 1 if a check fails.
    """
    from cluster.config.file import read_config
    from cluster.tools.doctor.report import run_doctor, run_doctor_with_smoke

    if report and not smoke:
        raise SetupError("--report needs --smoke")
    config = read_config(config_file)
    if smoke:
        report = report or Path(time.strftime("baton-smoke-%Y%m%d-%H%M%S.txt"))
        has_passed = run_doctor_with_smoke(config, report, start_timeout)
    else:
        has_passed = run_doctor(config)
    if not has_passed:
        raise typer.Exit(1)
