"""Pins the configured model to one commit and fetches it, with errors an operator can act on."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

from cluster.config.schema import Config
from protocol.errors import SetupError
from protocol.model import DESCRIPTION_FILES, ModelSource


def resolve_models(config: Config) -> dict[str, ModelSource]:
    """Each model's files, by the model's name."""
    sources = {}
    for name, model in config.by_model().items():
        with config.naming(name):
            sources[name] = resolve_configured_model(model)
    return sources


def describe_models(config: Config) -> str:
    return ", ".join(dict.fromkeys(each.model for each in config.by_model().values()))


def resolve_configured_model(config: Config) -> ModelSource:
    """The model, with the tokeniser that the configuration gives it."""
    model = resolve_model(config.model, config.revision)
    if config.tokenizer:
        try:
            tokenizer = resolve_model(config.tokenizer, config.tokenizer_revision)
        except SetupError as error:
            raise SetupError(f"tokenizer: {error}") from None
        model = dataclasses.replace(model, tokenizer=tokenizer)
    source = model.tokenizer or model
    with _hub_errors(source.name, source.revision):
        source.tokenizer_folder()
    return model


def resolve_model(name: str, revision: str | None) -> ModelSource:
    """Downloads only the small files, so that an unsupported model is refused early."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return ModelSource(str(folder.resolve()))
    if name.startswith((".", "/", "~")) or folder.exists():
        raise SetupError(f"the model {name!r} is not a folder")
    # Otherwise every later lookup of these files would draw a progress bar too.
    _show_progress(False)
    with _hub_errors(name, revision):
        snapshot = snapshot_download(name, revision=revision, allow_patterns=DESCRIPTION_FILES)
    # The hub's cache names a snapshot after its commit.
    return ModelSource(name, Path(snapshot).name)


def fetch_weights(model: ModelSource) -> None:
    _show_progress(True)
    with _hub_errors(model.name, model.revision):
        folder = model.folder(weights=True)
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("*.engine")):
        raise SetupError(
            f"the model {model.name!r} has no safetensors weights; "
            "to run it with random weights, set weights: random"
        )


def _show_progress(show: bool) -> None:
    # The hub's client warns if this call contradicts its environment variable.
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        (enable_progress_bars if show else disable_progress_bars)()


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        cause = "is gated: accept its terms on the hub and set HF_TOKEN"
    except RevisionNotFoundError:
        cause = f"has no revision {revision!r}"
    except (RepositoryNotFoundError, HFValidationError):
        cause = "is neither a folder nor on the hub (if it is private, set HF_TOKEN)"
    except LocalEntryNotFoundError:
        cause = "is neither a folder nor in the local cache, and the hub did not supply it"
    except Exception as error:  # the hub's client passes on those of its HTTP library
        cause = f"could not be downloaded: {str(error).strip().partition(chr(10))[0]}"
    else:
        return
    raise SetupError(f"the model {name!r} {cause}")
