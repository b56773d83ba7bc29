"""Keeps keys, tokens and passwords out of a report that will be shown to others."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from cluster.config.parts import stated
from cluster.config.schema import Config

MASK = "[redacted]"
# Whole words of a name, so that `max_num_tokens` and `tokenizer` are not taken for secrets.
_SECRET_WORD = r"(?:(?:api|access)?keys?|token|secrets?|passw(?:or)?d|credentials?|auth|headers)"
_SECRET_NAME = re.compile(rf"(?i)(?<![a-z]){_SECRET_WORD}(?![a-z])|password|passphrase")
# Masking a shorter value, such as the 1 of HF_HUB_DISABLE_IMPLICIT_TOKEN, would garble the text.
_LEAST_SECRET_CHARS = 6
# What is a secret by its form: a URL's password, HTTP credentials, a token of the Hugging Face Hub,
# and a value that a library logs under a secret's name. Each has the secret as its last part.
_SECRET_FORMS = re.compile(
    r"(?<=://)[^\s/]+(?=@)|(?<=\bBearer )\S+|(?<=Authorization: Basic )\S+|\bhf_[A-Za-z0-9]{20,}"
    rf"|(?i:(?<![a-z])(?P<name>{_SECRET_WORD}['\"]?(?:=|: )['\"]?))"
    rf"[\w+/=.~-]{{{2 * _LEAST_SECRET_CHARS},}}"
)


class Redactor:
    def __init__(self, config: Config, environment: Mapping[str, str]) -> None:
        self._key_variables = {each.api_key_env for each in config.tenants}
        values = [*self._secrets_in(environment), *self._secrets_in(stated(config))]
        values += [digest for each in config.tenants for digest in each.key_digests]
        # A variable may hold several keys, with commas between them.
        parts = {part.strip() for value in values for part in (value, *value.split(","))}
        long_enough = [part for part in parts if len(part) >= _LEAST_SECRET_CHARS]
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return _SECRET_FORMS.sub(lambda found: (found["name"] or "") + MASK, text)

    def document(self, value: Any) -> Any:
        """A copy of plain values, in which whatever has a secret's name is masked."""
        if isinstance(value, Mapping):
            return {
                name: MASK if self._names_secret(name) else self.document(each)
                for name, each in value.items()
            }
        return [*map(self.document, value)] if isinstance(value, list) else value

    def _names_secret(self, name: str) -> bool:
        return name in self._key_variables or bool(_SECRET_NAME.search(name))

    def _secrets_in(self, value: Any, *, is_secret: bool = False) -> Iterator[str]:
        if isinstance(value, Mapping):
            for name, each in value.items():
                yield from self._secrets_in(each, is_secret=is_secret or self._names_secret(name))
        elif isinstance(value, list):
            for each in value:
                yield from self._secrets_in(each, is_secret=is_secret)
        elif is_secret and isinstance(value, str):
            yield value
