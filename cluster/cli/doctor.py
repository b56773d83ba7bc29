"""`baton doctor`."""

import typer

from cluster.cli.options import (
    ConfigOption,
)


def doctor(config_file: ConfigOption = None) -> None:
    """Check that this machine can run the configuration, and suggest fixes.

    Exits with 1 if a check fails.
    """
    from cluster.config.file import read_config
    from cluster.tools.doctor.report import run_doctor

    if not run_doctor(read_config(config_file)):
        raise typer.Exit(1)
