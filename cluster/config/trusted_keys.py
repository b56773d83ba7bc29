"""Reads the public keys with which a model's folders must have been signed."""

import re
from collections.abc import Sequence
from pathlib import Path

from cluster.config.file import MAX_FILE_BYTES, read_text
from protocol.errors import SetupError

_PUBLIC_KEY = re.compile(r"-----BEGIN PUBLIC KEY-----[\w\s+/=]+-----END PUBLIC KEY-----", re.ASCII)


def is_key_text(value: str) -> bool:
    """An entry of `trusted_keys` is either a file's path or the key itself."""
    return "-----BEGIN" in value


def read_trusted_keys(values: Sequence[str]) -> tuple[str, ...]:
    """The keys as PEM text. A file may hold several."""
    keys = []
    for value in values:
        try:
            keys += _keys_in(value)
        except SetupError as error:
            raise SetupError(f"trusted_keys: {error}") from None
    return tuple(keys)


def _keys_in(value: str) -> list[str]:
    if is_key_text(value):
        name, text = "an entry", value
    else:
        name, text = value, read_text(Path(value).expanduser(), MAX_FILE_BYTES, "a public key")
    if "PRIVATE KEY" in text:
        raise SetupError(
            f"{name} holds a private key; give the public key, which "
            "`openssl pkey -pubout -in KEY` prints"
        )
    if not (keys := _PUBLIC_KEY.findall(text)):
        raise SetupError(f"{name} holds no public key in PEM format")
    return keys
