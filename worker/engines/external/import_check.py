"""Finds out whether a library imports, for `baton doctor`."""

import subprocess
import sys

_TIMEOUT_S = 300


def import_fault(module: str) -> str | None:
    """Why `module` does not import, or None if it does.

    It is imported in another process, because a broken install can crash or hang the importer.
    """
    command = [sys.executable, "-c", f"import {module}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"the import timed out after {_TIMEOUT_S} s"
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
