"""Which tools a chat request offers, and which of them the model may or must call."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from protocol.errors import RequestError
from router.generation.options import Json
from router.generation.request import ChatRequest
from router.text.bounded_json import naming_the_field

# With any of these, `properties` may not list all of an object's keys.
_MORE_KEYS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
# Look-around, word boundaries and back-references, which no grammar can enforce.
_LOOKAROUND = re.compile(r"(?<!\\)(?:\\\\)*+(?:\(\?<?[=!]|\\[bBk1-9])")
_DATA_KEYWORDS = {"const", "enum", "default", "examples"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}


class Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    parameters: Json | None = None
    strict: bool | None = None

    def arguments_schema(self) -> Json:
        schema = _closed(self.parameters)
        return schema if self.strict else without_lookaround(schema)


class _Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class _Allowed(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _AllowedChoice(Struct):
    allowed_tools: _Allowed


@dataclass(frozen=True, slots=True)
class ToolUse:
    # For the template.
    offered: list[Json]
    # Empty if the reply is not to call any.
    callable: list[Function]
    required: bool
    one_call: bool
    # The names of those that are offered and not callable.
    excluded: frozenset[str]

    def call_schema(self, arguments_key: str) -> Json:
        """Of one call. It has `$defs`, which belong at the root of whatever schema holds it."""
        calls, definitions = [], {}
        for at, function in enumerate(self.callable):
            path = f"#/$defs/tool{at}"
            definitions[f"tool{at}"] = moved_schema(function.arguments_schema(), path)
            properties = {"name": {"const": function.name}, arguments_key: {"$ref": path}}
            calls.append(
                {
                    "type": "object",
                    "properties": properties,
                    "required": list(properties),
                    "additionalProperties": False,
                }
            )
        return {"anyOf": calls, "$defs": definitions}


def read_tool_use(request: ChatRequest) -> ToolUse | None:
    """None if the request offers no tool."""
    offered, choice, param = request.tools or [], request.tool_choice, "tools"
    if request.functions and not offered:
        offered = [{"type": "function", "function": each} for each in request.functions]
        named = isinstance(request.function_call, dict)
        choice = {"function": request.function_call} if named else request.function_call
        param = "functions"
    if not offered:
        if choice not in (None, "none", "auto"):
            raise RequestError("tool_choice needs tools", param="tool_choice")
        return None
    with naming_the_field(param):
        functions = {t.function.name: t.function for t in msgspec.convert(offered, list[_Tool])}
    if len(functions) < len(offered):
        raise RequestError("two tools have the same name", param=param)
    names, required = list(functions), choice == "required"
    one_call = request.parallel_tool_calls is False or param == "functions"
    with naming_the_field("tool_choice"):
        if choice == "none":
            names = []
        elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = msgspec.convert(choice, _AllowedChoice).allowed_tools
            names = list(dict.fromkeys(tool.function.name for tool in allowed.tools))
            required = allowed.mode == "required"
        elif isinstance(choice, dict):
            names, required, one_call = [msgspec.convert(choice, _Tool).function.name], True, True
    if not functions.keys() >= set(names) or (required and not names):
        raise RequestError("tool_choice must name tools that the request has", param="tool_choice")
    return ToolUse(
        offered,
        [functions[name] for name in names],
        required,
        one_call,
        frozenset(functions) - set(names),
    )


def _closed(parameters: Json | None) -> Json:
    """JSON Schema allows keys that it does not list, but a function would not take them."""
    schema: Json = {"type": "object"} | (parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)) or _MORE_KEYS & schema.keys():
        return schema
    lists_all = all(isinstance(name, str) and name in listed for name in required)
    return schema | {"additionalProperties": False} if lists_all else schema


def without_lookaround(schema: Any) -> Any:
    """llguidance can be told to skip a keyword that it lacks, but not a pattern that it lacks."""
    if isinstance(schema, list):
        return list(map(without_lookaround, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: without_lookaround(each) for name, each in value.items()}
        elif not (key == "pattern" and isinstance(value, str) and _LOOKAROUND.search(value)):
            kept[key] = value if key in _DATA_KEYWORDS else without_lookaround(value)
    by_pattern = kept.get("patternProperties")
    if isinstance(by_pattern, dict) and any(map(_LOOKAROUND.search, by_pattern)):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)
    return kept


def moved_schema(schema: Json, path: str) -> Json:
    """The schema as it must read once it sits at `path` inside another."""

    def move(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(move, value))
        if not isinstance(value, dict):
            return value
        moved = {key: move(each) for key, each in value.items()}
        if isinstance(target := value.get("$ref"), str) and target.partition("/")[0] == "#":
            moved["$ref"] = path + target[1:]
        return moved

    return {key: value for key, value in move(schema).items() if key not in ("$schema", "$id")}
