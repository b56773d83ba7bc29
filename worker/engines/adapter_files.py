"""A pool's PEFT adapters: finds their files, and runs the checks that all engines share."""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from protocol.adapter_ids import adapter_id
from protocol.errors import SetupError
from protocol.model import read_model_json
from worker.settings import EngineSpec

# Copies of one model go by these names too.
_VARIANT = re.compile(r"^meta-|-(fp8|fp4|nvfp4|awq|gptq|bnb|int[48]|unsloth|hf)\b.*")


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    folder: Path
    config: dict[str, Any]
    # The highest, if it differs between modules.
    rank: int
    digest: str = ""

    @property
    def id(self) -> str:
        return adapter_id(self.name, self.digest)


def fetch_folder(source: str, key: str) -> Path:
    """A folder as it is, or a hub repository once it has downloaded.

    After an @ comes a repository's revision, or the digest that `pin_source` gave a folder.
    """
    if folder := _local_folder(source):
        return folder
    repository, _, revision = source.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"{key}: {source} is neither a folder nor on the hub ({cause})") from None


def pin_source(source: str, key: str) -> str:
    """A source that means the same in any process, and that changes when the adapter does."""
    if folder := _local_folder(source):
        return f"{folder.resolve()}@{content_digest(folder, key)}"
    if source.startswith(("/", "~", ".")):
        # The workers' nodes may have a folder that this machine lacks.
        return source
    # The hub's cache names a snapshot after its commit.
    return f"{source.partition('@')[0]}@{fetch_folder(source, key).name}"


def content_digest(folder: Path, key: str) -> str:
    """Of the adapter's configuration and weights, wherever they are."""
    digest = hashlib.sha256()
    try:
        for path in sorted(filter(Path.is_file, folder.glob("adapter_*"))):
            status = path.stat()
            digest.update(_file_digest(path, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise SetupError(f"{key}: cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:16]


def find_adapters(spec: EngineSpec) -> list[AdapterFiles]:
    """Raises SetupError, naming the adapter."""
    return [find_adapter(spec, name, source) for name, source in spec.pool.adapters.items()]


def find_adapter(spec: EngineSpec, name: str, source: str) -> AdapterFiles:
    key, limit = f"adapters.{name}", spec.pool.max_adapter_rank
    folder = fetch_folder(source, key)
    config = read_model_json(folder / "adapter_config.json", required=False)
    patterns = config.get("rank_pattern") or {}
    ranks = [config.get("r"), *(patterns.values() if isinstance(patterns, dict) else [None])]
    if not all(isinstance(each, int) and each > 0 for each in ranks):
        raise SetupError(f"{key}: {folder} has no adapter_config.json with a rank `r`")
    if (rank := max(each or 0 for each in ranks)) > limit:
        raise SetupError(f"{key} has rank {rank}, which is above max_adapter_rank ({limit})")
    if _is_other_model(base := str(config.get("base_model_name_or_path") or ""), spec):
        raise SetupError(
            f"{key} was trained for {base!r}, not {spec.model.name!r}; if those are the same "
            "weights, correct base_model_name_or_path in its adapter_config.json"
        )
    return AdapterFiles(name, folder, config, rank, content_digest(folder, key))


def _local_folder(source: str) -> Path | None:
    paths = (Path(each).expanduser() for each in (source, source.rpartition("@")[0]) if each)
    return next((each for each in paths if each.is_dir()), None)


@lru_cache(maxsize=4096)
def _file_digest(path: Path, _size_bytes: int, _changed_ns: int) -> bytes:
    """The other arguments make a file be read again when it has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_other_model(base: str, spec: EngineSpec) -> bool:
    """Only a hub id says which weights it stands for. A folder may have any name."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not Path(base).is_dir()
    return bool(is_hub_id and spec.model.revision) and _stem(base) != _stem(spec.model.name)


def _stem(hub_id: str) -> str:
    return _VARIANT.sub("", hub_id.rpartition("/")[2].lower())
