"""A chat request's messages, and the same as chat templates expect them."""

from typing import Any, Literal

from msgspec import Struct

from protocol.errors import RequestError
from router.generation.options import Json
from router.text.bounded_json import JsonGauge, parse_embedded

# Templates know two of OpenAI's roles by other names.
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}


class ContentPart(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


Content = str | list[ContentPart | str] | None


class FunctionCall(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None


def text_of(content: Content) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(part if isinstance(part, str) else _text_of_part(part) for part in content)


def _text_of_part(part: ContentPart) -> str:
    if part.type not in (None, "text", "input_text", "output_text", "reasoning_text", "refusal"):
        message = f"a message can hold only text, and this has a part of type {part.type!r}"
        raise RequestError(message, param="messages", code="unsupported_parameter")
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise RequestError(f"a part of type {part.type} lacks its text", param="messages")
    return text


def for_template(messages: list[Message]) -> list[Json]:
    """A key that has no value is left out, because templates ask whether it is there."""
    gauge = JsonGauge()
    converted = []
    last_call_id = ""
    for at, message in enumerate(messages):
        role = _TEMPLATE_ROLES.get(message.role, message.role)
        entry: Json = {"role": role, "content": text_of(message.content or message.refusal)}
        if message.name:
            entry["name"] = message.name
        if role == "tool":
            entry["tool_call_id"] = message.tool_call_id or last_call_id
        elif role == "assistant":
            reasoning = message.reasoning_content or message.reasoning
            if reasoning and isinstance(reasoning, str):
                entry["reasoning_content"] = reasoning
            older = [ToolCall(message.function_call)] if message.function_call else []
            for call in message.tool_calls or older:
                calls = entry.setdefault("tool_calls", [])
                last_call_id = call.id or f"call_{at}_{len(calls)}"
                function = _function(call.function, gauge)
                calls.append({"id": last_call_id, "type": "function", "function": function})
        converted.append(entry)
    return converted


def _function(call: FunctionCall, gauge: JsonGauge) -> Json:
    """Templates want the arguments as an object.

    If a model once wrote them wrongly they stay text, or its conversation could never go on.
    """
    arguments = call.arguments or {}
    if isinstance(arguments, str) and (parsed := parse_embedded(arguments, gauge)) is not None:
        arguments = parsed
    return {"name": call.name, "arguments": arguments}
