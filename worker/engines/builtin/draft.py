"""A pool's draft model, as a worker of its own would be specified. Free of torch."""

import dataclasses
from pathlib import Path

from huggingface_hub import snapshot_download

from protocol.errors import SetupError
from protocol.model import DESCRIPTION_FILES, ModelLimits, ModelSource, load_tokenizer
from worker.settings import EngineSpec, PoolSettings


def draft_spec(spec: EngineSpec) -> EngineSpec | None:
    """None if the pool has no draft model. Raises SetupError for one with other tokens."""
    settings = spec.pool.speculation
    if settings is None or settings.model is None:
        return None
    model = _resolve(settings.model)
    if _vocabulary(model.folder()) != _vocabulary(spec.model.folder()):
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


def _vocabulary(folder: Path) -> dict[str, int] | int:
    """Less the special tokens, to which a larger model of the family often adds."""
    if not (folder / "tokenizer.json").exists():
        return ModelLimits.read(folder).vocab_size
    vocabulary: dict[str, int] = load_tokenizer(folder).get_vocab(with_added_tokens=False)
    return vocabulary
