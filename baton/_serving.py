"""Starts and stops a cluster. `baton._launcher` runs it, in a child process."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from baton._config import Config, plain
from baton._errors import SetupError

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# For the last lines of output, which a stopped cluster has already written.
_OUTPUT_DEADLINE_S = 5


def serve(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config | None = None,
    *,
    port: int | None = None,
    timeout_s: float | None = None,
    quiet: bool = False,
    **settings: Any,
) -> "Cluster":
    """Starts a cluster on this machine, and returns it once every worker is ready.

    Args:
        config: A model's hub id or folder, the path of a YAML file, a dict or a Config.
        port: The HTTP port. The default is `router.port` if that is given, or else a free port.
        timeout_s: How long the start may take, with the download. By default there is no limit.
        quiet: Whether to discard the cluster's output, which otherwise goes to `sys.stderr`.
        settings: Configuration keys that win over those in `config`, such as `engine="sim"`.

    Raises:
        SetupError: The cluster could not start. None of its processes is left.
    """
    request = plain({**_source(config), "overrides": settings, "port": port})
    return Cluster(request, timeout_s, quiet)


def _source(config: object) -> dict[str, Any]:
    if isinstance(config, Config):
        return {"settings": config.to_dict()}
    if isinstance(config, Mapping | None):
        return {"settings": config}
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"expected a model, a path, a dict or a Config, not {config!r}")
    # os.path's functions do not raise on an unknown ~user or a name that is too long.
    path = os.path.expanduser(config)  # noqa: PTH111
    if Path(path).suffix.lower() in _CONFIG_SUFFIXES or os.path.isfile(path):  # noqa: PTH113
        return {"file": path}
    return {"settings": {"model": config}}


class Cluster:
    """A running cluster, which `serve` returns. Use it in a `with` block, or call `stop`.

    Attributes:
        url: The router's address, such as http://127.0.0.1:24817. OpenAI's API is under /v1.
        model: The name that requests give as their `model`.
    """

    url: str
    model: str

    def __init__(self, request: dict[str, Any], timeout_s: float | None, quiet: bool) -> None:
        self._owner_pid = os.getpid()
        self._channel, launchers_end = multiprocessing.Pipe()
        with launchers_end:
            # -P keeps the user's modules from shadowing ours. In a session of its own, the cluster
            # does not get the Ctrl-C that interrupts a notebook's cell.
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton._launcher", str(self._owner_pid)],
                stdin=launchers_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
        self._stopping = threading.Lock()
        self._last_line = ""
        self._output = threading.Thread(
            target=self._relay, args=(self._launcher.stdout, quiet), daemon=True
        )
        try:
            self._output.start()
            atexit.register(self.stop, drain=False)
            self.url, self.model = self._start(request, timeout_s)
        except BaseException:
            self._stop(drain=False)
            raise

    def stop(self, *, drain: bool = True) -> None:
        """Returns when the cluster's processes have ended. Calling it again does nothing.

        With `drain`, open requests first get `router.shutdown_timeout_s` to finish.
        """
        if failure := self._stop(drain):
            warnings.warn(f"The Baton cluster had failed: {failure}", RuntimeWarning, stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=error_type is None)

    def __repr__(self) -> str:
        state = "running" if self._launcher.poll() is None else "stopped"
        return f"<baton.Cluster of {self.model} at {self.url}, {state}>"

    def _start(self, request: dict[str, Any], timeout_s: float | None) -> tuple[str, str]:
        try:
            self._channel.send(request)
            if not self._channel.poll(timeout_s):
                raise SetupError(f"the cluster was not ready within timeout_s ({timeout_s:g} s)")
            reply = self._channel.recv()
        except (EOFError, ConnectionError):
            status = self._launcher.wait()
            self._output.join(_OUTPUT_DEADLINE_S)
            raise SetupError(
                f"the launcher exited with status {status}. Its last output was: {self._last_line}"
            ) from None
        if "error" in reply:
            raise SetupError(reply["error"])
        return reply["url"], reply["model"]

    def _stop(self, drain: bool) -> str | None:
        """Returns the cause, if the cluster had already failed."""
        # A forked copy of the caller does not own the cluster.
        if os.getpid() != self._owner_pid:
            return None
        with self._stopping:
            if self._channel.closed:
                return None
            try:
                if drain:
                    self._launcher.terminate()
                    self._launcher.wait()
            finally:
                # Ctrl-C during the drain comes here too.
                with suppress(ConnectionError):
                    self._channel.send("stop")
                self._launcher.wait()
                atexit.unregister(self.stop)
                self._output.join(_OUTPUT_DEADLINE_S)
            with self._channel, suppress(EOFError, ConnectionError):
                return self._channel.recv().get("error") if self._channel.poll() else None
            return None

    def _relay(self, output: IO[str], quiet: bool) -> None:
        """Through `sys.stderr`, so that a notebook shows the output and pytest captures it."""
        with output:
            for line in output:
                self._last_line = line.strip() or self._last_line
                # The pipe must be emptied even if the caller has closed its stream.
                with suppress(OSError, ValueError):
                    if not quiet:
                        print(line, end="", file=sys.stderr, flush=True)
