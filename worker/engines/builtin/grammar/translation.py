"""An order's grammar in llguidance's terms."""

import json
import re
from typing import TYPE_CHECKING

from llguidance import LLMatcher

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

# The spacing of `json.dumps`. Given a choice, a small model can write whitespace for ever.
_SPACING: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}
# A schema's start, and whatever may spell one without being it: strings, comments and regexes.
_LARK_PIECE = re.compile(r'(?P<schema>%json\s*)|"(\\.|[^"\\])*"|(#|//).*|/(\\.|[^/\\])+/')


def translate(kind: str, source: str) -> str:
    """`kind` names a field of `Grammar`. Raises ValueError if a schema is no JSON object."""
    match kind:
        case "json_object":
            return LLMatcher.grammar_from_json_schema({"type": "object"}, overrides=_SPACING)
        case "json_schema":
            schema = "{}" if source.strip() == "true" else source
            return LLMatcher.grammar_from_json_schema(schema, overrides=_SPACING)
        case "regex":
            return LLMatcher.grammar_from_regex(source)
        case "lark":
            return LLMatcher.grammar_from_lark(_space_schemas(source))
    raise ValueError("it is empty")


def _space_schemas(lark: str) -> str:
    """Give the schemas inside a Lark grammar the same spacing as any other."""
    parts, copied, position = [], 0, 0
    while piece := _LARK_PIECE.search(lark, position):
        position = piece.end()
        if piece["schema"]:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            if isinstance(schema, dict):
                schema["x-guidance"] = {**schema.get("x-guidance", {}), **_SPACING}
                parts += [lark[copied : piece.end()], json.dumps(schema)]
                copied = position
    return "".join([*parts, lark[copied:]])
