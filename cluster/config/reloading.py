"""`baton serve --reload`: reads the configuration file again each time that it is saved."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from cluster.config.file import read_yaml
from cluster.config.model_settings import REVISION_KEYS
from cluster.config.schema import Config
from protocol.errors import SetupError

POLL_S = 0.2


class Reloader:
    """Make it before the file is first read, so that no save is missed."""

    def __init__(self, path: Path, read: Callable[[Path], Config]) -> None:
        self.path = path
        self._read = read
        self._read_stamp = self._stamp()
        # The commit that each hub id and revision in the file has stood for.
        self._commits: dict[tuple[str | None, str | None], str | None] = {}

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
        return self._read(self.path).map_models(self._with_kept_commits)

    def keep_commits(self, config: Config, pinned: Config) -> None:
        """Otherwise a new commit on the hub would make the next save restart every worker."""
        for model, found in zip(
            config.by_model().values(), pinned.by_model().values(), strict=True
        ):
            for key, revision_key in REVISION_KEYS.items():
                source = getattr(model, key), getattr(model, revision_key)
                self._commits[source] = getattr(found, revision_key)

    def _with_kept_commits(self, model: Config) -> Config:
        for key, revision_key in REVISION_KEYS.items():
            if commit := self._commits.get((getattr(model, key), getattr(model, revision_key))):
                model = replace(model, **{revision_key: commit})
        return model

    def _stamp(self) -> tuple[int, int, int] | None:
        """By the path, as editors and Kubernetes save a file by putting another in its place."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns
