"""A configuration, built from the same keys and values as the YAML file.

Baton's other packages are imported only when a Config is made. That keeps `import baton` quick, and
lets `baton.serve` work beside a user's own `cluster.py` or `worker.py`.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec

from baton._errors import SetupError


class Config:
    """A checked, read-only configuration. Its keywords are the configuration file's top-level keys.

        config = Config("Qwen/Qwen3-8B", router={"split": "always"})
        config.router.split

    Raises SetupError if a key is unknown or a value is not valid.
    """

    __slots__ = ("_given", "_parsed")

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        from cluster.config.file import parse_config

        self._given = plain(settings if model is None else {"model": model, **settings})
        with _public_errors():
            self._parsed = parse_config(self._given)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a YAML or JSON file, as `baton serve --config` does."""
        from cluster.config.file import read_config, read_yaml

        file = Path(path).expanduser()
        with _public_errors():
            read_config(file)
            settings: Any = read_yaml(file)
        return cls(**settings or {})

    def to_dict(self) -> dict[str, Any]:
        """The keys that were given, as plain values. Defaults are left out."""
        return plain(self._given)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return getattr(self._parsed, key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._parsed == other._parsed

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{key}={value!r}' for key, value in self._given.items())})"


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy that has only the types of JSON."""
    copy: dict[str, Any] = json.loads(json.dumps(settings, default=_plain_value))
    return copy


def _plain_value(value: object) -> object:
    if isinstance(value, os.PathLike):
        # A relative path could be taken for a name on the hub.
        return str(Path(value).expanduser().absolute())
    if isinstance(value, Mapping):
        return dict(value)
    try:
        return msgspec.to_builtins(value)
    except TypeError:
        raise SetupError(f"a configuration cannot hold a {type(value).__name__}") from None


@contextmanager
def _public_errors() -> Iterator[None]:
    from protocol import errors

    try:
        yield
    except errors.SetupError as error:
        raise SetupError(str(error)) from None
