"""Writes under another name, so that the output folder is either complete or not there."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from protocol.errors import SetupError


class OutputFolder:
    def __init__(self, path: Path, *, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Raises SetupError at once if the result could not be put at `path`."""
        self.path = Path(os.path.realpath(path))
        self._overwrite = overwrite
        self._token = secrets.token_hex(4)
        self._partial = self._beside(".{}.partial")
        if self.path.exists() and not self.path.is_dir():
            raise SetupError(f"{path} exists and is not a folder")
        for each in (*inputs, Path.cwd()):
            if each.resolve().is_relative_to(self.path):
                raise SetupError(f"the output would replace {each}; choose another folder")
        if self.path.is_mount():
            raise SetupError(f"{path} is a mount point; choose a folder inside it")
        if self._is_taken() and not overwrite:
            raise SetupError(f"{path} already exists; choose another folder, or add --overwrite")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """The folder to write in. It is removed at the end, unless it has been moved into place."""
        self._partial.mkdir(parents=True)
        try:
            yield self._partial
        finally:
            shutil.rmtree(self._partial, ignore_errors=True)

    def publish(self) -> Path:
        replaced = self._beside("{}.replaced")
        is_taken = self._is_taken()
        if is_taken and not self._overwrite:
            kept = self._partial.rename(self._beside("{}.new"))
            raise SetupError(f"{self.path} appeared meanwhile, so the result is in {kept}")
        try:
            if is_taken:
                self.path.rename(replaced)
            self._partial.rename(self.path)
        finally:
            if replaced.exists() and not self.path.exists():
                replaced.rename(self.path)
        shutil.rmtree(replaced, ignore_errors=True)
        return self.path

    def set_aside(self) -> Path:
        """Keeps a checkpoint that failed its thresholds, where nothing will deploy it."""
        return self._partial.rename(self._beside("{}.failed"))

    def _is_taken(self) -> bool:
        return self.path.is_dir() and any(self.path.iterdir())

    def _beside(self, pattern: str) -> Path:
        return self.path.parent / f"{pattern.format(self.path.name)}-{self._token}"
