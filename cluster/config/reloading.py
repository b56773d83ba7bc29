"""`baton serve --reload`: reads the configuration file again each time that it is saved."""

import time
from collections.abc import Callable
from pathlib import Path

from cluster.config.file import read_yaml
from cluster.config.schema import Config
from protocol.errors import SetupError

POLL_S = 0.2


class Reloader:
    """Make it before the file is first read, so that no save is missed."""

    def __init__(self, path: Path, read: Callable[[Path], Config]) -> None:
        self.path = path
        self._read = read
        self._read_stamp = self._stamp()

    def is_saved(self) -> bool:
        """Whether the file has been saved since it was last read."""
        return self._stamp() != self._read_stamp

    def read(self) -> Config:
        """Waits until the file's writer has paused. Raises SetupError."""
        while (stamp := self._stamp()) != self._read_stamp:
            self._read_stamp = stamp
            time.sleep(POLL_S)
        # It would stand for the default model with no keys, but is more likely a failed save.
        if read_yaml(self.path) is None:
            raise SetupError(f"{self.path} is empty")
        return self._read(self.path)

    def _stamp(self) -> tuple[int, int, int] | None:
        """By the path, as editors and Kubernetes save a file by putting another in its place."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns
