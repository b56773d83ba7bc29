"""The child process behind `baton.serve`. It takes the signals and owns the cluster's processes.

Its standard input is a two-way channel to the caller. The caller sends a request, and is told of
the cluster's URL or of an error. SIGTERM drains the cluster. A second message, or the caller's
death, stops the cluster at once.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from cluster.config.file import override, parse_config, read_config, read_yaml
from cluster.config.schema import Config
from cluster.embedded.environment import free_ports
from cluster.embedded.processes import kill_descendants
from cluster.embedded.stopping import ignore_signals
from protocol.errors import SetupError

_POLL_S = 0.1
# A download in native code does not answer signals.
_TIDY_DEADLINE_S = 5


def main() -> None:
    # The thread that started this process may have had signals blocked.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    channel: Connection[Any, Any] = Connection(os.dup(sys.stdin.fileno()))
    request = channel.recv()
    threading.Thread(target=_end_with_caller, args=(channel, int(sys.argv[1])), daemon=True).start()
    try:
        config = requested_config(request)
        # Imported late, so that a mistake in the configuration is reported quickly.
        from cluster.embedded import launcher

        launcher.serve(config, on_ready=lambda url, name: channel.send({"url": url, "model": name}))
    except SetupError as error:
        ignore_signals()
        with suppress(ConnectionError):
            channel.send({"error": str(error)})
        sys.exit(1)


def requested_config(request: dict[str, Any]) -> Config:
    """The file or the settings, with the overrides and the port applied."""
    settings: Any = request.get("settings")
    if "file" in request:
        # Read as a configuration first, so that an error names the file.
        read_config(Path(request["file"]))
        settings = read_yaml(Path(request["file"]))
    settings, overrides = settings or {}, request["overrides"]
    if "model" in settings and overrides.get("model", settings["model"]) != settings["model"]:
        # That commit belongs to the other model.
        settings = settings | {"revision": None}
    settings = _merged(settings, overrides)
    config = parse_config(settings)
    port = request["port"]
    if port is None:
        port = (settings.get("router") or {}).get("port")
    return override(config, keys={}, router={"port": port or free_ports(1)[0]}, workers={})


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _end_with_caller(channel: "Connection[Any, Any]", caller_pid: int) -> NoReturn:
    # The channel outlives a caller whose forked children hold it, so the parent is watched too.
    with suppress(ConnectionError):
        while os.getppid() == caller_pid and not channel.poll(_POLL_S):
            pass
    deadline_s = time.monotonic() + _TIDY_DEADLINE_S
    # The first signal begins a drain, and the next one cuts it short.
    while time.monotonic() < deadline_s:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_POLL_S)
    kill_descendants()
    os._exit(1)


if __name__ == "__main__":
    main()
