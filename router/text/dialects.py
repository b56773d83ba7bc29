"""How a family of models writes tool calls and reasoning."""

from dataclasses import dataclass
from typing import Literal

from router.text.chat_template import ChatTemplate

ToolFormatName = Literal["auto", "hermes", "qwen_xml", "llama3", "mistral"]
ReasoningName = Literal["auto", "think", "none"]


@dataclass(frozen=True, slots=True)
class ToolFormat:
    # Before and after a call, or a list of them. Empty for none.
    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    # A reply may be a call with no opener.
    bare: bool = False
    # Whether the family's templates can render two calls in one message.
    parallel: bool = True
    # For a call written as `name[ARGS]{...}`: what may follow the name.
    name_ends: tuple[str, ...] = ()
    # A call may be written as `<function=name><parameter=key>value</parameter></function>`.
    tagged: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *self.name_ends)


HERMES = ToolFormat("<tool_call>", "</tool_call>")
QWEN_XML = ToolFormat(HERMES.opener, HERMES.closer, tagged=True)
LLAMA3 = ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True, parallel=False)
MISTRAL = ToolFormat("[TOOL_CALLS]", name_ends=("[CALL_ID]", "[ARGS]"))
# What a grammar makes any model write.
PLAIN_JSON = ToolFormat(bare=True)


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    opener: str
    closer: str


_THINK = ThoughtTags("<think>", "</think>")
_KNOWN_TAGS = (_THINK, ThoughtTags("[THINK]", "[/THINK]"))


def find_tool_format(template: ChatTemplate, name: ToolFormatName) -> ToolFormat | None:
    """None for a template that takes tools, and asks for calls in some other way."""
    if not template.takes_tools:
        # Then the router describes the tools, and asks for this format.
        return HERMES
    if name != "auto":
        return {"hermes": HERMES, "qwen_xml": QWEN_XML, "llama3": LLAMA3, "mistral": MISTRAL}[name]
    source = template.source
    if HERMES.opener in source:
        # Several families put something else between the same tags.
        return QWEN_XML if "<function=" in source else None if "<arg_key>" in source else HERMES
    if MISTRAL.opener in source:
        return MISTRAL
    return LLAMA3 if "<|start_header_id|>" in source else None


def find_thought_tags(template: ChatTemplate, name: ReasoningName) -> ThoughtTags | None:
    if name != "auto":
        return _THINK if name == "think" else None
    source = template.source
    return next((t for t in _KNOWN_TAGS if t.opener in source or t.closer in source), None)
