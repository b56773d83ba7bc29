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

    def text(self) -> str:
        lines = "\n".join(self.heading).splitlines()
        comments = "".join(f"# {line}".rstrip() + "\n" for line in lines)
        return comments + "---\n".join(map(to_yaml, self.documents))


def to_yaml(document: Document) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=1000)


def merged(base: Document, overrides: Document) -> Document:
    """Mappings are merged key by key. Anything else, lists too, is replaced."""
    result = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # Kubernetes and Serve's own reader differ from PyYAML on which plain words are no strings.
    is_ambiguous = text.lower() in ("y", "n") or text[:1].isdigit()
    style = "|" if "\n" in text else "'" if is_ambiguous else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)
