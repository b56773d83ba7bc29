"""Checks that a model's folders are as their publisher signed them, with `model-signing`.

Only local elliptic-curve keys are used, so the library contacts no host.
"""

import importlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from protocol.errors import SetupError
from protocol.logs import log
from protocol.model import ModelSource
from worker.engines.adapter_files import fetch_folder
from worker.settings import EngineSpec

SIGNATURE_FILE = "model.sig"
_MAX_NAMED_FILES = 10


def signing_library(needed_by: str) -> Any:
    try:
        return importlib.import_module("model_signing")
    except ImportError as error:
        raise SetupError(
            f"{needed_by} needs the model-signing library ({error}); "
            "from a clone of Baton, run pip install '.[signing]'"
        ) from None


def hashing_config(library: Any) -> Any:
    """The library's defaults, except that a file may be a link, as in the Hub's cache."""
    config = library.hashing.Config().set_ignored_paths(paths=[SIGNATURE_FILE])
    return config.set_allow_symlinks(True)


def check_trusted_keys(keys: Sequence[str]) -> None:
    for key in keys:
        _verifier(key)


def verify_pool(spec: EngineSpec) -> None:
    """Verifies every folder that the pool's workers load from, if the model has trusted keys."""
    if spec.trusted_keys:
        verify_adapters(spec.pool.adapters, spec.trusted_keys)
        for setting, folder in _folders(spec):
            _verify_setting(setting, folder, spec.trusted_keys)


def verify_adapters(sources: Mapping[str, str], keys: Sequence[str]) -> None:
    for name, source in sources.items() if keys else ():
        setting = f"adapters.{name}"
        _verify_setting(setting, fetch_folder(source, setting), keys)


def verify_folder(folder: Path, keys: Sequence[str]) -> None:
    """`keys` are public keys as PEM text, of which any one may have made the signature."""
    verifiers = [_verifier(key) for key in keys]
    # Installed with the library, which `_verifier` has just found.
    from cryptography.exceptions import InvalidSignature

    signature = folder / SIGNATURE_FILE
    if not signature.is_file():
        raise SetupError(f"{folder} has no {SIGNATURE_FILE}, which trusted_keys requires")
    # The library does not look behind these, but an engine would.
    if links := [path for path in folder.rglob("*") if path.is_symlink() and path.is_dir()]:
        raise SetupError(f"{str(links[0])!r} is a link to a folder, which no signature covers")
    for verifier in verifiers:
        try:
            verifier.verify(folder, signature)
        except _Mismatch as error:
            raise SetupError(f"{folder} does not match its signature: {error}") from None
        except InvalidSignature:
            raise SetupError(f"{signature} has been changed since it was made") from None
        except Exception as error:  # a damaged signature file raises all kinds
            if not str(error).startswith("Key mismatch"):
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                raise SetupError(f"{signature} cannot be checked ({cause})") from None
        else:
            log.info("%s matches its signature", folder)
            return
    raise SetupError(f"{signature} was not made with any of trusted_keys")


def _verify_setting(setting: str, folder: Path, keys: Sequence[str]) -> None:
    try:
        verify_folder(folder, keys)
    except SetupError as error:
        raise SetupError(f"{setting}: {error}") from None


def _folders(spec: EngineSpec) -> Iterator[tuple[str, Path]]:
    """Each folder with the setting that names it, the small ones first."""
    pool = spec.pool
    if spec.model.tokenizer:
        yield "tokenizer", _whole_folder(spec.model.tokenizer)
    if pool.speculation and pool.speculation.model:
        yield "speculation.model", fetch_folder(pool.speculation.model, "speculation.model")
    if pool.engine_dir:
        yield "engine_dir", Path(pool.engine_dir)
    yield "model", _whole_folder(spec.model)


def _whole_folder(model: ModelSource) -> Path:
    """A signature covers every file of a repository, and not only those that an engine reads."""
    if model.revision:
        return Path(snapshot_download(model.name, revision=model.revision))
    return model.folder()


class _Mismatch(Exception):
    pass


def _verifier(key: str) -> Any:
    library = signing_library("trusted_keys")
    hashing = hashing_config(library)
    # The library would skip whatever paths the signer left out, and an engine would load them.
    hashing.add_ignored_paths = lambda **_: None
    verifier = library.verifying.Config().set_hashing_config(hashing)
    # The library's own message prints each digest as raw bytes. If a later release renames this
    # method, such a folder is still refused, with that message.
    verifier._get_manifest_diff = _raise_mismatch
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(key)
        file.flush()
        try:
            return verifier.use_elliptic_key_verifier(public_key=file.name)
        except Exception:  # another kind of key merely lacks an attribute
            raise SetupError(
                "trusted_keys: each key must be an elliptic-curve public key "
                "(P-256, P-384 or P-521) in PEM format"
            ) from None


def _raise_mismatch(*manifests: Any) -> None:
    found, signed = (
        {file.identifier: file.digest for file in each.resource_descriptors()} for each in manifests
    )
    faults = [
        *(
            f"{name!r} was changed"
            for name in signed
            if found.get(name, signed[name]) != signed[name]
        ),
        *(f"{name!r} is missing" for name in signed if name not in found),
        *(f"{name!r} was added" for name in found if name not in signed),
    ]
    if len(faults) > _MAX_NAMED_FILES:
        faults[_MAX_NAMED_FILES:] = [f"and {len(faults) - _MAX_NAMED_FILES:,} more"]
    raise _Mismatch(", ".join(faults))
