"""The body of a Messages request, and the chat request that means the same."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from protocol.errors import RequestError
from router.api.anthropic.cache_control import cache_wish
from router.api.anthropic.conversation import Block, CacheControl, Turn, as_messages
from router.api.omitted_tools import ToolType, cannot_force
from router.generation.errors import unsupported
from router.generation.options import (
    MAX_STOP_STRINGS,
    Json,
    JsonSchema,
    Options,
    Refused,
    ResponseFormat,
    StopString,
    TokenCount,
)
from router.generation.request import MAX_TOOLS, ChatRequest
from router.generation.retention import CacheWish


class Tool(Struct):
    # Only Anthropic's own toolsets have no name.
    name: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    type: ToolType | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None

    @property
    def vendor_type(self) -> str | None:
        """Set for a tool that Anthropic defines, which comes with no schema."""
        return None if self.type == "custom" else self.type


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class _MessagesChat(ChatRequest, kw_only=True):
    # `max_tokens` is required, so agents always send the most that Anthropic's models allow.
    stops_at_context_end: ClassVar[bool] = True

    wish: CacheWish | None

    def cache_wish(self) -> CacheWish | None:
        return self.wish


class CountTokensBody(Options, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Block] | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    # Where `output_config.format` was while it was in beta.
    output_format: OutputFormat | None = None
    chat_template_kwargs: Json | None = None
    cache_control: CacheControl | None = None
    # These need Anthropic's servers to run something, or to keep state between requests.
    thread: Refused = None
    compaction: Refused = None
    mcp_servers: Refused = None
    container: Refused = None

    @property
    def omitted_tool_types(self) -> list[str]:
        return [tool.vendor_type for tool in self.tools or [] if tool.vendor_type]

    def as_chat(self, max_tokens: int | None = None) -> ChatRequest:
        if self.n not in (None, 1):
            raise unsupported("n", " on this route")
        fields: dict[str, Any] = {name: getattr(self, name) for name in Options.__struct_fields__}
        fields |= self._conversation_fields() | self._tool_fields() | self._thinking_fields()
        fields["stop"] = self.stop_sequences or self.stop
        if given := (self.output_config and self.output_config.format) or self.output_format:
            fields["response_format"] = ResponseFormat(
                "json_schema", JsonSchema(given.schema, True)
            )
        return _MessagesChat(max_tokens=max_tokens, wish=self._cache_wish(), **fields)

    def _cache_wish(self) -> CacheWish | None:
        system = self.system if isinstance(self.system, list) else []
        leading = [each.cache_control for each in self.tools or []]
        leading += [each.cache_control for each in system]
        return cache_wish(leading, self.messages, self.cache_control)

    def _conversation_fields(self) -> Json:
        """A last turn that is the assistant's is a prefill, which the reply continues."""
        messages = as_messages(self.system, self.messages)
        if messages and messages[-1].role == "assistant":
            if messages[-1].tool_calls:
                message = "messages ends with a tool_use block; send its tool_result after it"
                raise RequestError(message, param="messages")
            if messages[-1].content:
                return {"messages": messages, "continue_final_message": True}
            messages.pop()
        if not messages:
            raise RequestError("messages has no content", param="messages")
        return {"messages": messages}

    def _tool_fields(self) -> Json:
        tools = self.tools or []
        offered = [_chat_tool(tool, at) for at, tool in enumerate(tools) if not tool.vendor_type]
        if (choice := self.tool_choice) is None:
            return {"tools": offered}
        chat_choice: str | Json = choice.type
        forced: list[Tool] = []
        if choice.type == "any":
            chat_choice, forced = "required", [] if offered else tools
        elif choice.type == "tool":
            if not choice.name:
                raise RequestError("tool_choice lacks the tool's name", param="tool_choice")
            chat_choice = {"type": "function", "function": {"name": choice.name}}
            forced = [tool for tool in tools if tool.name == choice.name]
        if forced and forced[0].vendor_type:
            raise cannot_force(forced[0].vendor_type)
        parallel = not choice.disable_parallel_tool_use
        return {"tools": offered, "tool_choice": chat_choice, "parallel_tool_calls": parallel}

    def _thinking_fields(self) -> Json:
        effort = self.output_config.effort if self.output_config else None
        variables = self.chat_template_kwargs or {}
        if self.thinking is not None:
            variables = {"enable_thinking": self.thinking.type != "disabled"} | variables
        return {"reasoning_effort": effort, "chat_template_kwargs": variables}


class MessagesBody(CountTokensBody, kw_only=True):
    # With 0, the request only puts its prompt in the cache.
    max_tokens: TokenCount


def _chat_tool(tool: Tool, at: int) -> Json:
    if tool.name is None or tool.input_schema is None:
        field = "input_schema" if tool.name else "name"
        raise RequestError(f"tools[{at}] lacks the field {field}", param="tools")
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
