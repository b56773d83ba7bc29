"""The rules of a grammar for one function's arguments, in each syntax that formats use."""

from typing import Any

from router.generation.grammars import MAX_GRAMMAR_BYTES, schema_text
from router.generation.lark import Lark, string, text_without
from router.generation.options import Json
from router.generation.tools import Function, moved_schema
from router.text.dialects import JSON, PYTHON, Literals, Tags, ToolFormat
from router.text.replies.parameter_types import Allowed, ParameterTypes
from router.text.replies.patterns import filled, first_word
from router.text.replies.writing import before_value

# With any other keyword, an object is more than a list of parameters that stand on their own.
_OF_PLAIN_OBJECTS = {
    *("type", "properties", "required", "additionalProperties", "$defs", "definitions"),
    *("title", "description", "$schema", "$id", "examples"),
}
_MAX_PARAMETERS = 64
_ROOT = "#/$defs/parameters"


class ArgumentRules:
    def __init__(self, lark: Lark, *, holds_all: bool) -> None:
        """Unless it `holds_all`, a function that is not strict may be given any arguments."""
        self._lark = lark
        self._holds_all = holds_all
        self._rules: dict[tuple[Tags | Literals, str], str] = {}

    def of(self, form: ToolFormat, function: Function) -> str:
        if (key := (form.arguments, function.name)) not in self._rules:
            is_held = function.strict or self._holds_all
            self._rules[key] = self._held(form, function) if is_held else self._free(form)
        return self._rules[key]

    def _held(self, form: ToolFormat, function: Function) -> str:
        schema, is_strict = function.arguments_schema(), bool(function.strict)
        if form.arguments != JSON and (rule := self._one_by_one(form, schema, is_strict)):
            return rule
        # Tags cannot express every schema, so the parser takes a JSON object in any format.
        whole = self._lark.json(schema_text(schema, is_strict=is_strict))
        return f'"(**" {whole} ")"' if form.arguments == PYTHON else whole

    def _free(self, form: ToolFormat) -> str:
        lark, syntax = self._lark, form.arguments
        if syntax == JSON:
            return lark.json('{"type": "object"}')
        if isinstance(syntax, Tags):
            return f"({lark.spelled(syntax.before_value)} {self._tagged_text(form, syntax)})*"
        values = lark.rule(lark.json("{}"), *self._raw_string(syntax), "/True|False|None/")
        pair = f"{lark.spelled('$key' + syntax.assignment)} {values}"
        opener, closer = map(string, syntax.brackets)
        return f"{opener} ({pair} ({string(syntax.separator)} {pair})*)? {closer}"

    def _one_by_one(self, form: ToolFormat, schema: Json, is_strict: bool) -> str | None:
        """None if the schema needs more than a rule for each parameter."""
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = (
            schema.keys() <= _OF_PLAIN_OBJECTS and schema.get("additionalProperties") is False
        )
        if not (is_plain and isinstance(listed, dict) and isinstance(required, list)):
            return None
        if len(listed) > _MAX_PARAMETERS or not all(isinstance(each, str) for each in required):
            return None
        # Each parameter that has a reference needs a copy of the whole schema.
        copies = sum("$ref" in repr(each) for each in listed.values())
        if copies * len(repr(schema)) > MAX_GRAMMAR_BYTES // 16 or listed.keys() < set(required):
            return None
        moved, types = moved_schema(schema, _ROOT), ParameterTypes(schema)
        pairs = []
        for key, own in moved["properties"].items():
            if not (isinstance(own, dict) and key.replace("-", "_").isidentifier()):
                return None
            if "$ref" in repr(own):
                own = {"allOf": [own], "$defs": {"parameters": moved}}
            if (pair := self._pair(form, key, own, types.of(key), is_strict)) is None:
                return None
            pairs.append((pair, key in required))
        if isinstance(syntax := form.arguments, Tags):
            return " ".join(pair + "?" * (not is_required) for pair, is_required in pairs) or '""'
        return self._in_brackets(syntax, pairs)

    def _in_brackets(self, syntax: Literals, pairs: list[tuple[str, bool]]) -> str:
        """Any parameter up to the first required one may come first, and has no comma before it."""
        lark, comma = self._lark, string(syntax.separator)
        opener, rest = map(string, syntax.brackets)
        choices = [rest]
        for pair, is_required in reversed(pairs):
            choices = [f"{pair} {rest}", *([] if is_required else choices)]
            rest = lark.rule(f"({comma} {pair}){'' if is_required else '?'} {rest}")
        return f"{opener} {lark.rule(*choices)}"

    def _pair(
        self, form: ToolFormat, key: str, schema: Json, allowed: Allowed, is_strict: bool
    ) -> str | None:
        lark, syntax = self._lark, form.arguments
        is_text = allowed.kinds - {"null"} == {"string"} and not allowed.limits_strings
        if isinstance(syntax, Literals):
            choices = [lark.json(schema_text(schema, is_strict=is_strict))]
            if syntax == PYTHON:
                choices += _python_constants(schema, allowed)
            elif is_text and allowed.strings is None:
                choices += self._raw_string(syntax)
            elif is_text and allowed.strings:
                quote = lark.spelled(syntax.raw_quote)
                choices += [f"{quote} {string(each)} {quote}" for each in sorted(allowed.strings)]
            return lark.rule(f"{string(key + syntax.assignment)} {lark.rule(*choices)}")
        kind = min(allowed.kinds - {"string", "null"}, default="null")
        as_text, as_json = (lark.spelled(before_value(syntax, key, k)) for k in ("string", kind))
        after = lark.spelled(filled(syntax.after_value, key=key))
        if allowed.kinds and "string" not in allowed.kinds:
            return lark.rule(
                f"{as_json} {lark.json(schema_text(schema, is_strict=is_strict))} {after}"
            )
        if not is_text:
            return None
        if allowed.strings is None:
            choices = [f"{as_text} {self._tagged_text(form, syntax, key)}"]
        else:
            choices = [f"{as_text} {string(each)} {after}" for each in sorted(allowed.strings)]
        if "null" in allowed.kinds and (allowed.strings is not None or as_text != as_json):
            choices.append(f'{as_json} "null" {after}')
        return lark.rule(*choices) if choices else None

    def _tagged_text(self, form: ToolFormat, tags: Tags, key: str = "$key") -> str:
        """Text in which the parser can find no other end than the closing tag."""
        closing = tags.after_value.partition("$")[0].strip()
        others = map(first_word, (tags.before_value, form.tail, form.closer))
        value = self._lark.up_to(text_without(closing, *others), closing)
        rest = filled(tags.after_value, key=key).partition(closing)[2]
        return f"{value} {self._lark.spelled(rest)}"

    def _raw_string(self, syntax: Literals) -> list[str]:
        if not (quote := syntax.raw_quote):
            return []
        return [f"{self._lark.spelled(quote)} {self._lark.up_to(text_without(quote), quote)}"]


def _python_constants(schema: dict[str, Any], allowed: Allowed) -> list[str]:
    is_any_boolean = schema.get("type") == "boolean" and not {"enum", "const"} & schema.keys()
    return ['"None"'] * ("null" in allowed.kinds) + ['"True"', '"False"'] * is_any_boolean
