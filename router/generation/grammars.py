"""The grammar that holds a reply to what its request asks for. Workers compile it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from protocol.errors import RequestError
from protocol.worker_pb2 import Grammar
from router.generation.errors import unsupported
from router.generation.lark import Lark
from router.generation.options import Json, Options, StructuredOutputs
from router.generation.tools import ToolUse, moved_schema, without_lookaround
from router.text.bounded_json import JsonGauge, parse_embedded
from router.text.dialects import ThoughtFormat

MAX_GRAMMAR_BYTES = 512 << 10
_LENIENT = {"x-guidance": {"lenient": True}}
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


@dataclass(frozen=True, slots=True)
class Constraint:
    # The parameter that asks for it.
    param: str
    # A JSON schema, or else a regular expression.
    rule: Json | str
    # If not, keywords that no grammar can enforce are skipped. OpenAI then takes any schema.
    is_strict: bool = True

    def grammar(self) -> Grammar:
        if self.rule == {"type": "object"}:
            return Grammar(json_object=True)
        if isinstance(self.rule, str):
            return Grammar(regex=self._text())
        return Grammar(json_schema=self._text())

    def grammar_after_thought(
        self, thought: ThoughtFormat, marker_tokens: Mapping[str, int], *, opened: bool
    ) -> Grammar:
        """The model may reason freely first. Only for a schema."""
        lark = Lark(marker_tokens)
        lead = lark.before_answer(thought, is_open=opened)
        header = lark.spelled(thought.answer_opener) if thought.next_message else ""
        return Grammar(lark=lark.grammar(f"{lead} {header} {lark.json(self._text())}"))

    def _text(self) -> str:
        rule = self.rule
        text = rule if isinstance(rule, str) else schema_text(rule, is_strict=self.is_strict)
        check_size(len(text.encode()), self.param)
        return text


def schema_text(schema: Json, *, is_strict: bool) -> str:
    sent = schema if is_strict else without_lookaround(schema) | _LENIENT
    return msgspec.json.encode(sent).decode()


def read_constraint(request: Options) -> Constraint | None:
    asked = _response_format(request)
    if (given := request.structured_outputs) is not None:
        if given.grammar or given.structural_tag:
            raise unsupported("structured_outputs", " with a grammar or a structural tag")
        asked += _constraints(given, "structured_outputs")
    if request.guided_json is not None or request.guided_regex is not None or request.guided_choice:
        older = StructuredOutputs(
            request.guided_json, None, request.guided_regex, request.guided_choice
        )
        asked += _constraints(older, None)
    if len(asked) > 1:
        message = f"a reply cannot follow both {asked[0].param} and {asked[1].param}"
        raise RequestError(message, param=asked[1].param)
    return asked[0] if asked else None


def call_constraint(use: ToolUse, arguments_key: str, answer: Constraint | None) -> Constraint:
    """Calls as plain JSON, which every engine can enforce; or else the answer, if one is given."""
    schema = use.call_schema(arguments_key)
    is_strict = any(function.strict for function in use.callable)
    if answer is not None:
        if isinstance(answer.rule, str):
            raise unsupported(answer.param, " together with tools, but for a JSON schema")
        rule = answer.rule if answer.is_strict else without_lookaround(answer.rule)
        schema["$defs"]["answer"] = moved_schema(rule, "#/$defs/answer")
        schema["anyOf"].append({"$ref": "#/$defs/answer"})
        return Constraint(answer.param, schema, is_strict or answer.is_strict)
    if not use.one_call:
        schema |= {"type": "array", "items": {"anyOf": schema.pop("anyOf")}, "minItems": 1}
    return Constraint("tool_choice", schema, is_strict)


def check_size(size_bytes: int, param: str) -> None:
    if size_bytes > MAX_GRAMMAR_BYTES:
        message = f"{param} makes a grammar of more than {MAX_GRAMMAR_BYTES >> 10} KiB"
        raise RequestError(message, param=param)


def _response_format(request: Options) -> list[Constraint]:
    if (given := request.response_format) is None or given.type == "text":
        return []
    if given.type == "json_object":
        return [Constraint("response_format", {"type": "object"}, is_strict=False)]
    if given.json_schema is None:
        raise RequestError("response_format lacks its json_schema", param="response_format")
    return [
        Constraint(
            "response_format", given.json_schema.schema or {}, bool(given.json_schema.strict)
        )
    ]


def _constraints(given: StructuredOutputs, param: str | None) -> list[Constraint]:
    rules: dict[str, Json | str] = {}
    if isinstance(given.json, str):
        if (schema := parse_embedded(given.json, JsonGauge())) is None:
            raise RequestError("the schema is not a JSON object", param=param or "guided_json")
        rules["json"] = schema
    elif given.json is not None:
        rules["json"] = given.json
    if given.json_object:
        rules["json_object"] = {"type": "object"}
    if given.regex is not None:
        rules["regex"] = given.regex
    if given.choice:
        check_size(sum(map(len, given.choice)), param or "guided_choice")
        rules["choice"] = "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", each) for each in given.choice)
    return [Constraint(param or f"guided_{kind}", rule) for kind, rule in rules.items()]
