"""Runs `baton serve` in a child process for the length of a smoke test."""

import asyncio
import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from cluster.config.schema import Config
from cluster.embedded.updates import write_whole
from cluster.tools.doctor.smoke.client import CheckFailed

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.2
_ROUTER_RESTART_S = 300
# What `baton serve` prints.
_READY, _APPLIED, _ERROR_PREFIX = "Baton is ready at", "The file has been applied.", "baton: "


class TrialCluster:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config = config
        self._config_path = folder / "baton.json"
        self._log_path = folder / "baton.log"

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    @contextmanager
    def running(self) -> Iterator[None]:
        write_whole(self._config_path, self._config)
        serve = ["serve", "--config", str(self._config_path), "--reload"]
        with self._log_path.open("w") as log:
            # In a session of its own, so that Ctrl-C reaches only this process.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cluster.cli", *serve],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_stop_with_parent,
            )
        try:
            yield
        finally:
            self._process.terminate()
            self._process.wait()

    async def wait_until_ready(self, timeout_s: float) -> None:
        await self._wait_for(_READY, timeout_s, "the workers were not ready")

    async def split_always(self) -> None:
        """Only the router restarts, so the same workers serve the local and the split replies."""
        router = replace(self._config.router, split="always")
        write_whole(self._config_path, replace(self._config, router=router))
        await self._wait_for(_APPLIED, _ROUTER_RESTART_S, "the router had not restarted")

    async def _wait_for(self, words: str, timeout_s: float, otherwise: str) -> None:
        deadline_s = time.monotonic() + timeout_s
        while words not in self.log:
            if (status := self._process.poll()) is not None:
                errors = [each for each in self.log.splitlines() if each.startswith(_ERROR_PREFIX)]
                cause = errors[-1] if errors else f"baton serve exited with status {status}"
                raise CheckFailed(cause.removeprefix(_ERROR_PREFIX))
            if time.monotonic() > deadline_s:
                raise CheckFailed(f"{otherwise} after {timeout_s:g} s")
            await asyncio.sleep(_POLL_S)


def _stop_with_parent() -> None:
    """A doctor that is killed must not leave workers that hold the GPUs."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
