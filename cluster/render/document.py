"""A rendered file: its text, and what its reader should know."""

from dataclasses import dataclass, field
from typing import Any

import yaml

Document = dict[str, Any]


@dataclass(frozen=True)
class Rendered:
    heading: list[str]
    documents: list[Document]
    notes: list[str] = field(default_factory=list)
    # What will be slow, or will not work, if the file is used as it is.
    warnings: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = "\n".join(self.heading).splitlines()
        comments = "".join(f"# {line}".rstrip() + "\n" for line in lines)
        return comments + "---\n".join(map(to_yaml, self.documents))


def to_yaml(document: Document) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=1000)


def merged(base: Document, overrides: Document) -> Document:
    """Mappings are merged by key, and lists of named entries by name. The rest is replaced."""
    result = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            value = merged(base[key], value)
        elif _is_named_list(value) and _is_named_list(base.get(key)):
            value = list({each["name"]: each for each in [*base[key], *value]}.values())
        result[key] = value
    return result


def _is_named_list(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and isinstance(each.get("name"), str) for each in value
    )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # Kubernetes and Serve's own reader differ from PyYAML on which plain words are no strings.
    is_ambiguous = text.lower() in ("y", "n") or text[:1].isdigit()
    style = "|" if "\n" in text else "'" if is_ambiguous else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)
