"""The Responses API's tools, as the plain functions that chat templates know.

A tool in a namespace becomes `namespace__name`. A custom tool, which takes free text, becomes a
function with one string parameter. Hosted tools are left out.
"""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from protocol.errors import RequestError
from router.api.omitted_tools import ToolType, cannot_force
from router.api.responses.custom_input import INPUT_SCHEMA
from router.generation.options import Json
from router.generation.request import MAX_TOOLS, ToolChoice
from router.text.bounded_json import naming_the_field

_OWN_TYPES = ("function", "custom", "namespace")


class _InputFormat(Struct):
    syntax: str = "lark"
    definition: str | None = None


class _Tool(Struct):
    type: ToolType
    name: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    description: str | None = None
    format: _InputFormat | None = None
    # Of a namespace.
    tools: list[Json] | None = None


class _Choice(Struct):
    type: ToolType
    name: str | None = None
    namespace: str | None = None
    # Of `allowed_tools`.
    tools: "list[_Choice] | None" = None
    mode: Literal["auto", "required"] = "auto"


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponsesTools:
    def __init__(self, tools: list[Json]) -> None:
        # For the chat request.
        self.functions: list[Json] = []
        self.omitted_types: list[str] = []
        self._by_function: dict[str, ClientTool] = {}
        self._add(tools, "tools", None)

    def find(self, called: str) -> ClientTool:
        """Instructions often name a tool without its namespace, and models then do the same."""
        if tool := self._by_function.get(called):
            return tool
        namesakes = [tool for tool in self._by_function.values() if tool.name == called]
        return namesakes[0] if len(namesakes) == 1 else ClientTool(called)

    def chat_choice(self, given: ToolChoice) -> ToolChoice:
        if not isinstance(given, dict):
            if given == "required" and self.omitted_types and not self.functions:
                raise cannot_force(self.omitted_types[0])
            return given
        with naming_the_field("tool_choice"):
            choice = msgspec.convert(given, _Choice)
        if choice.type == "allowed_tools":
            return self._allowed(choice.tools or [], choice.mode)
        if choice.type == "namespace":
            return self._allowed([choice], "required")
        if choice.type not in _OWN_TYPES:
            raise cannot_force(choice.type)
        return _function({"name": self._chosen_function(choice)})

    def _allowed(self, choices: list[_Choice], mode: str) -> Json:
        if len(choices) > MAX_TOOLS:
            raise RequestError(f"tool_choice has more than {MAX_TOOLS} tools", param="tool_choice")
        names = [self._chosen_function(c) for c in choices if c.type in ("function", "custom")]
        spaces = {each.name for each in choices if each.type == "namespace" and each.name}
        names += [name for name, tool in self._by_function.items() if tool.namespace in spaces]
        hosted = [each.type for each in choices if each.type not in _OWN_TYPES]
        if mode == "required" and hosted and not names:
            raise cannot_force(hosted[0])
        tools = [_function({"name": name}) for name in names]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    def _chosen_function(self, choice: _Choice) -> str:
        if not choice.name:
            raise RequestError("tool_choice lacks the tool's name", param="tool_choice")
        tool = self.find(function_name(choice.name, choice.namespace))
        return function_name(tool.name, tool.namespace)

    def _add(self, tools: list[Json], path: str, namespace: _Tool | None) -> None:
        # Said once, at the namespace's first tool, to keep the prompt short.
        lead = namespace.description if namespace else None
        for at, given in enumerate(tools):
            place = f"{path}[{at}]"
            tool = _parse(given, place)
            if tool.type not in _OWN_TYPES:
                self.omitted_types.append(tool.type)
            elif tool.name is None:
                raise RequestError(f"{place} lacks its name", param="tools")
            elif tool.type != "namespace":
                space = namespace.name if namespace else None
                known_as = ClientTool(tool.name, space, tool.type == "custom")
                self._add_function(known_as, _definition(tool, given), lead)
                lead = None
            elif namespace is None:
                self._add(tool.tools or [], f"{place}.tools", tool)
            else:
                raise RequestError(f"{place} is a namespace inside a namespace", param="tools")

    def _add_function(self, tool: ClientTool, definition: Json, lead: str | None) -> None:
        if len(self.functions) == MAX_TOOLS:
            message = f"tools and their namespaces have more than {MAX_TOOLS} tools"
            raise RequestError(message, param="tools")
        definition["name"] = name = function_name(tool.name, tool.namespace)
        if lead:
            definition["description"] = _paragraphs(lead, definition.get("description"))
        self._by_function[name] = tool
        self.functions.append(_function(definition))


def _parse(given: Json, place: str) -> _Tool:
    try:
        return msgspec.convert(given, _Tool)
    except msgspec.ValidationError as error:
        raise RequestError(f"{place}: {error}".replace("`$.", "`"), param="tools") from None


def _definition(tool: _Tool, given: Json) -> Json:
    if tool.type == "function":
        return {key: value for key, value in given.items() if key != "type" and value is not None}
    grammar = None
    if (form := tool.format) is not None and form.definition:
        grammar = f"The input must follow this {form.syntax} grammar:\n{form.definition}"
    description = _paragraphs(tool.description, grammar)
    return {"name": tool.name, "description": description, "parameters": INPUT_SCHEMA}


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _function(definition: dict[str, Any]) -> Json:
    return {"type": "function", "function": definition}
