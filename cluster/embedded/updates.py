"""How the launcher passes each newly saved configuration to the driver, in the cluster's folder."""

from pathlib import Path

import msgspec

CONFIG_FILE = "config.json"
_UPDATE_FILE = "update.json"


class Update(msgspec.Struct):
    """A pinned configuration, or else why the file was refused."""

    config: object = None
    refusal: str = ""
    # Whether the operator has agreed to lose authentication, encryption or the check of signatures.
    may_remove_protection: bool = False


def send_update(folder: Path, update: Update) -> None:
    """Replaces one that the driver has not taken yet."""
    write_whole(folder / _UPDATE_FILE, update)


def has_update(folder: Path) -> bool:
    return (folder / _UPDATE_FILE).exists()


def take_update(folder: Path) -> Update:
    taken = (folder / _UPDATE_FILE).replace(folder / f"{_UPDATE_FILE}.taken")
    return msgspec.json.decode(taken.read_bytes(), type=Update)


def write_whole(path: Path, value: object) -> None:
    """The other process never reads a part of it."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(msgspec.json.encode(value))
    partial.replace(path)
