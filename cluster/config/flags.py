"""Applies the flags of `baton serve` on top of the configuration file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from cluster.config.file import override, parse_config, parse_yaml, read_config
from cluster.config.misplaced_keys import places_of
from cluster.config.schema import Config
from protocol.errors import SetupError
from router.tenants.keys import digest_of_new_key

# The tenant that `--api-key` makes.
API_KEY_TENANT = "default"
# vLLM's other spellings of values.
_SYNONYMS = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_dtype": {"fp8_e4m3": "fp8"},
}
_TOKEN_UNITS = {"": 1, "k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}


@dataclass(frozen=True)
class Flags:
    """In the mappings, None stands for a flag that was not given."""

    keys: Mapping[str, Any] = field(default_factory=dict)
    router: Mapping[str, Any] = field(default_factory=dict)
    # The number of workers of each role.
    workers: Mapping[str, int | None] = field(default_factory=dict)
    every_pool: Mapping[str, Any] = field(default_factory=dict)
    # The model's name, and then its aliases.
    served_names: Sequence[str] = ()
    api_keys: Sequence[str] = field(default=(), repr=False)
    # Each is KEY=VALUE. They are applied last, and in order.
    assignments: Sequence[str] = ()

    def read(self, path: Path | None) -> Config:
        """The configuration in the file, or the defaults, with these flags applied."""
        keys = _given(self.keys)
        if self.served_names:
            keys["served_name"] = self.served_names[0]
        document = _document(override(read_config(path), keys, self.router, self.workers))
        if aliases := self.served_names[1:]:
            document["api"]["model_aliases"] = list(aliases)
        for pool in _pools(document):
            pool |= _given(self.every_pool)
        if self.api_keys:
            digests = [digest_of_new_key(key, "--api-key") for key in self.api_keys]
            others = [each for each in document["tenants"] if each["name"] != API_KEY_TENANT]
            own = {"name": API_KEY_TENANT, "api_key_sha256": digests, "admin": True}
            document["tenants"] = [*others, own]
        for assignment in self.assignments:
            _assign(document, assignment)
        return parse_config(document)


def assignments_for(flag: str) -> list[str]:
    """The uses of `--set` that may stand for a flag that `baton serve` does not have."""
    places = places_of(flag.removeprefix("--"), msgspec.inspect.type_info(Config))
    return [f"--set '{re.sub(r'[A-Z]+', '*', each)}=VALUE'" for each in places]


def token_count(flag: str, text: str | None) -> int | None:
    """Reads a length as vLLM does, where 32k is 32,000 and 32K is 32,768."""
    if text is None or text in ("auto", "-1"):
        return None
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9}(?=\D))?)([kKmM]?)", text)):
        raise SetupError(f"{flag} is {text!r}, but must be a number of tokens, as in 8192 or 8K")
    return round(float(found[1]) * _TOKEN_UNITS[found[2]])


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _SYNONYMS.get(key, {}).get(value, value)
        for key, value in flags.items()
        if value is not None
    }


def _document(config: Config) -> dict[str, Any]:
    # JSON turns tuples into lists, which can be changed.
    document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(config))
    return document


def _pools(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for section in (document, *(document.get("models") or {}).values()):
        yield from (section.get("pools") or {}).values()


def _assign(document: dict[str, Any], assignment: str) -> None:
    key, has_value, text = assignment.partition("=")
    if not has_value or "" in key.split("."):
        raise SetupError("--set takes KEY=VALUE, as in --set slo.ttft_ms=500")
    value = parse_yaml(text, Path(f"--set {key}"))
    if isinstance(value, dict) and not text.lstrip().startswith("{"):
        # YAML takes text such as the address :: for a mapping.
        value = text
    if key == "model" and value != document["model"]:
        # The revision is a commit of the model that is being replaced.
        document["revision"] = None
    try:
        _copy_inherited_sections(document, key)
        _put(document, key, value)
        if key.startswith("pools.*."):
            for _, model in _entries(document["models"]):
                if model.get("pools"):
                    _put(model, key, value)
    except LookupError as error:
        raise SetupError(f"--set {key}: {error.args[0]}") from None


def _copy_inherited_sections(document: dict[str, Any], key: str) -> None:
    """A model's own `pools` or `sim` replaces the top-level one whole, so setting one key of such
    a section would otherwise drop all the others."""
    for name, model in _entries(document["models"]):
        for section in ("pools", "sim"):
            is_set = key.startswith((f"models.{name}.{section}.", f"models.*.{section}."))
            if is_set and not model.get(section):
                model[section] = deepcopy(document[section])


def _entries(models: object) -> list[tuple[str, dict[str, Any]]]:
    """An earlier `--set` may have put anything here, to be refused later."""
    items = models.items() if isinstance(models, dict) else ()
    return [(name, model) for name, model in items if isinstance(model, dict)]


def _put(section: Any, path: str, value: object) -> None:
    """Raises LookupError if the path leads nowhere."""
    if isinstance(section, dict):
        entries = {key: key for key in section}
    elif isinstance(section, list):
        # An entry of a list goes by its index, or by its name as a tenant does.
        entries = {str(index): index for index in range(len(section))}
        entries |= {
            e["name"]: n for n, e in enumerate(section) if isinstance(e, dict) and "name" in e
        }
    else:
        raise LookupError(f"the setting before {path!r} is a single value, and has no keys")
    # A name that is already there may have dots of its own, as Qwen2.5 does.
    matches = [name for name in entries if f"{path}.".startswith(f"{name}.")]
    head = max(matches, key=len, default=path.partition(".")[0])
    if head not in entries and head != "*" and isinstance(section, list):
        raise LookupError(f"the list has no entry with the name or the index {head!r}")
    if head == "*" and not entries:
        raise LookupError("there is no entry for * to stand for")
    rest = path[len(head) + 1 :]
    for key in set(entries.values()) if head == "*" else [entries.get(head, head)]:
        if not rest:
            # A later `--set` may change it under one entry only.
            section[key] = deepcopy(value)
            continue
        if isinstance(section, dict) and section.get(key) is None:
            section[key] = {}
        _put(section[key], rest, value)
