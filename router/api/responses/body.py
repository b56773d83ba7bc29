"""The body of a Responses request, and the chat request that means the same."""

from itertools import takewhile
from typing import Any, Literal

from msgspec import Struct

from protocol.errors import RequestError
from router.api.responses.custom_input import as_arguments
from router.api.responses.tools import ResponsesTools, function_name
from router.generation.errors import unsupported
from router.generation.messages import Content, FunctionCall, Message, ToolCall, text_of
from router.generation.options import Json, JsonSchema, PositiveTokenCount, Refused, ResponseFormat
from router.generation.request import ChatOptions, ChatRequest, ToolList

# What the chat request calls a parameter, and what this one does.
PARAM_NAMES = {"messages": "input", "prompt": "input", "response_format": "text"}

ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "additional_tools",
]


class Item(Struct):
    type: ItemType | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    # What a custom tool's call has in place of `arguments`.
    input: str | None = None
    output: Content = None
    tools: ToolList | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class Text(Struct):
    format: TextFormat | None = None


class Reasoning(Struct):
    effort: str | None = None


class ResponsesBody(ChatOptions, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: PositiveTokenCount | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    # These need state that outlives a request.
    previous_response_id: Refused = None
    conversation: Refused = None
    background: Refused = None
    prompt: Refused = None

    @property
    def scored(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or [])

    def toolset(self) -> ResponsesTools:
        items = [] if isinstance(self.input, str) else self.input
        added = [t for item in items if item.type == "additional_tools" for t in item.tools or []]
        return ResponsesTools([*(self.tools or []), *added])

    def as_chat(self, toolset: ResponsesTools) -> ChatRequest:
        if self.n not in (None, 1):
            raise unsupported("n", " on this route")
        fields: dict[str, Any] = {f: getattr(self, f) for f in ChatOptions.__struct_fields__}
        fields["tools"] = toolset.functions
        fields["tool_choice"] = toolset.chat_choice(self.tool_choice)
        if self.text is not None and (given := self.text.format) is not None:
            fields["response_format"] = ResponseFormat(
                given.type, JsonSchema(given.schema, given.strict)
            )
        return ChatRequest(
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            logprobs=self.scored,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            **fields,
        )

    def _messages(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        for item in items:
            if item.type != "additional_tools":
                _add_item(messages, item)
        if not messages:
            raise RequestError("input is empty", param="input")
        # Agents send their instructions in several parts, and a model expects one system message.
        leading = [text_of(m.content) for m in takewhile(lambda m: m.role == "system", messages)]
        if len(leading) > 1:
            messages[: len(leading)] = [Message("system", "\n\n".join(leading))]
        return messages


def _add_item(messages: list[Message], item: Item) -> None:
    """Reasoning, text and calls are items apart here, and one message to a template."""
    if item.type in ("function_call_output", "custom_tool_call_output"):
        messages.append(Message("tool", item.output, tool_call_id=item.call_id))
        return
    if item.type in (None, "message") and item.role != "assistant":
        if item.role is None:
            raise RequestError("a message in input lacks its role", param="input")
        messages.append(Message("user" if item.role == "user" else "system", item.content))
        return
    joins = bool(messages) and messages[-1].role == "assistant"
    is_call = item.type in ("function_call", "custom_tool_call")
    if not joins or (not is_call and messages[-1].content):
        messages.append(Message("assistant"))
    turn = messages[-1]
    if item.type in (None, "message"):
        turn.content = item.content
    elif item.type == "reasoning":
        turn.reasoning_content = text_of(item.content)
    elif item.name is None:
        raise RequestError(f"a {item.type} in input lacks its name", param="input")
    else:
        turn.tool_calls = turn.tool_calls or []
        arguments = (
            item.arguments if item.type == "function_call" else as_arguments(item.input or "")
        )
        function = FunctionCall(function_name(item.name, item.namespace), arguments)
        turn.tool_calls.append(ToolCall(function, item.call_id))
