"""Asks the operator before a change that nobody would want to make by accident."""

import os
import sys

from cluster.config.hazards import Hazard
from cluster.console import note
from protocol.errors import SetupError


def confirm(hazards: list[Hazard], *, is_reload: bool = False) -> None:
    """Raises SetupError unless the change may go ahead. The caller has printed the warnings."""
    if not hazards:
        return
    if _has_terminal():
        # Not typer's prompt, which would keep Ctrl-C from draining an embedded cluster.
        print("Deploy anyway? [y/N]: ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise SetupError("nothing was deployed; to deploy without confirmation, pass --yes")
    elif is_reload and (opening := [each.text for each in hazards if each.removes_protection]):
        # Nobody gave a command for this, and a file that was cut short may have lost its tenants.
        raise SetupError(f"{opening[0]} Without a terminal, --reload does that only with --yes")
    else:
        note(
            "Deploying without confirmation, because standard input is not a terminal. "
            "To see the changes without deploying, use --dry-run."
        )


def _has_terminal() -> bool:
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    try:
        # The shell would stop a background job that read from its terminal.
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        # It is not this process's controlling terminal, so no job control applies.
        return True
