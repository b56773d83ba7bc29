"""Finds a pool's draft model and builds an `EngineSpec` for it, without importing torch."""

import dataclasses
from pathlib import Path

from huggingface_hub import snapshot_download

from protocol.errors import SetupError
from protocol.model import DESCRIPTION_FILES, ModelLimits, ModelSource, load_tokenizer
from worker.settings import EngineSpec, PoolSettings


def draft_spec(spec: EngineSpec) -> EngineSpec | None:
    """None if the pool has no draft model. Raises SetupError if its vocabulary differs."""
    settings = spec.pool.speculation
    if settings is None or settings.method != "draft" or settings.model is None:
        return None
    model = _resolve(settings.model)
    if not _have_one_vocabulary(model.folder(), spec.model.folder()):
        raise SetupError(
            f"speculation.model: {settings.model} has another vocabulary than {spec.model.name}"
        )
    pool = PoolSettings(role=spec.pool.role)
    return dataclasses.replace(spec, model=model, pool=pool, quantization="auto")


def _resolve(name: str) -> ModelSource:
    if (folder := Path(name).expanduser()).is_dir():
        return ModelSource(str(folder.resolve()))
    try:
        return ModelSource(
            name, Path(snapshot_download(name, allow_patterns=DESCRIPTION_FILES)).name
        )
    except (OSError, ValueError):
        raise SetupError(f"speculation.model: {name} is neither a folder nor on the hub") from None


def _have_one_vocabulary(*folders: Path) -> bool:
    """Ignores special tokens, because a larger model of the same family often has more."""
    if not all((each / "tokenizer.json").exists() for each in folders):
        return len({ModelLimits.read(each).vocab_size for each in folders}) == 1
    ours, theirs = (load_tokenizer(each).get_vocab(with_added_tokens=False) for each in folders)
    return bool(ours == theirs)
