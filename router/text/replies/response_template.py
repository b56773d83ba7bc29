"""A `response_template`, which is how transformers describes the parts of a model's reply.

The router cannot use transformers' own parser. The oldest transformers that Baton supports lacks
it, and the router does not import transformers.
"""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import regex
from msgspec import Struct

Pattern = regex.Pattern[str]
Content = Literal[
    "text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list"
]

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_LOOK_BEHIND = regex.compile(r"\(\?<[=!]|\\[bBmM]|(?<![\[\\])\^")
# How far from the prompt's end the reply may have begun.
_MAX_PREFILL_CHARS = 16 << 10


class ContentOptions(Struct):
    strip: bool = True
    string_delims: list[tuple[str, str]] = []
    tag_pattern: str = ""
    value_parser: "ValueParser | None" = None
    value_parser_by: "ParserByGroup | None" = None
    merge_duplicates: bool = False
    line_sep: str = "\n"
    kv_sep: str = ":"


class ValueParser(Struct):
    name: Content = "text"
    args: ContentOptions = msgspec.field(default_factory=ContentOptions)


class ParserByGroup(Struct):
    group: str
    parsers: dict[str, ValueParser]


class FieldSpec(Struct, forbid_unknown_fields=True):
    open: str | list[str] | None = None
    open_pattern: str | None = None
    close: str | list[str] | None = None
    close_pattern: str | None = None
    content: Content = "text"
    content_args: ContentOptions = msgspec.field(default_factory=ContentOptions)
    transform: Any = None
    transform_each: bool = False
    join: str | None = None
    # A stream cannot take back what it has sent, so every field may repeat, or be missing.
    repeats: bool = False
    optional: bool = True


class _Spec(Struct, forbid_unknown_fields=True):
    fields: dict[str, FieldSpec]
    version: Literal[1] = 1
    defaults: dict[str, Any] = {}
    start_anchor: str | list[str] | None = None
    start_anchor_pattern: str | None = None


@dataclass(frozen=True, slots=True)
class Field:
    kind: Literal["reasoning", "content", "call"]
    # None for the field that takes whatever is in no other.
    opener: Pattern | None
    closer: Pattern | None
    spec: FieldSpec


class ResponseTemplate:
    def __init__(self, description: Any) -> None:
        """Raises ValueError, with a message that names the fault."""
        try:
            spec = msgspec.convert(description, _Spec)
            self.fields = [_field(name, each) for name, each in spec.fields.items()]
            anchor = _compile(spec.start_anchor, spec.start_anchor_pattern, regex.REVERSE)
        except (msgspec.ValidationError, regex.error) as error:
            raise ValueError(f"response_template is not valid: {error}") from None
        if anchor is None or not self.fields:
            raise ValueError("response_template needs a start_anchor and at least one field")
        unopened = [each for each in self.fields if each.opener is None]
        if len(unopened) > 1:
            raise ValueError("only one field of response_template may lack open and open_pattern")
        self.rest = unopened[0] if unopened else None
        self._anchor = anchor
        # Roughly, but well enough to tell which special tokens it refers to.
        self.spelling = msgspec.json.encode(spec.fields).decode().replace("\\", "")
        # Whether a match may depend on the text before it.
        patterns = [each.pattern for f in self.fields for each in (f.opener, f.closer) if each]
        self.looks_back = any(map(_LOOK_BEHIND.search, patterns))

    def has(self, kind: str) -> bool:
        return any(field.kind == kind for field in self.fields)

    def prefill(self, prompt: str) -> str:
        """What the prompt has already written of the reply."""
        found = self._anchor.search(prompt, max(0, len(prompt) - _MAX_PREFILL_CHARS))
        return prompt[found.end() :] if found else ""


def _field(name: str, spec: FieldSpec) -> Field:
    options = spec.content_args
    if spec.content == "xml-inline" and "key" not in regex.compile(options.tag_pattern).groupindex:
        raise ValueError(f"response_template's field {name} needs a tag_pattern with a group key")
    opener = _compile(spec.open, spec.open_pattern)
    closer = _compile(spec.close, spec.close_pattern)
    if name == "tool_calls":
        return Field("call", opener, closer, spec)
    return Field("reasoning" if name in _REASONING_FIELDS else "content", opener, closer, spec)


def _compile(
    literals: str | list[str] | None, source: str | None, flags: int = 0
) -> Pattern | None:
    if literals:
        words = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
        source = "|".join(map(regex.escape, words))
    return regex.compile(source, regex.DOTALL | flags) if source else None
