"""The outline of a conversation, and what a chat template does with conversations of that outline.

Searching a real prompt for a real message proves little, because templates trim and escape text,
and a short message may be found by chance. So the template is given a stand-in that has the same
outline, and a unique mark in place of each text.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple, TypeVar

from protocol.errors import RequestError
from router.text.allowance import spend_on, stop_if_withdrawn
from router.text.chat_template import ChatTemplate, Conversation, Message

CALLED_TOOL = "look_up_tides"
# Templates treat a first and a second system message or call specially, but not a fourth.
_MOST_ALIKE = 3
_MARK = re.compile(r"mark\d+x")

T = TypeVar("T", bound=Hashable)


class Kind(NamedTuple):
    """All that a template is likely to ask about a message."""

    role: str
    has_text: bool = True
    has_reasoning: bool = False
    calls: int = 0
    # Some call's arguments are not a JSON object, as when a reply was cut off.
    has_broken_arguments: bool = False
    # It is a tool result whose id is not that of any of the latest calls.
    answers_no_call: bool = False


class Outline(NamedTuple):
    kinds: tuple[Kind, ...]
    has_tools: bool = False
    # Some tool has no description or no parameters.
    has_bare_tool: bool = False
    add_generation_prompt: bool = True

    @classmethod
    def of(cls, conversation: Conversation) -> "Outline":
        """Repetitions are left out, so a conversation soon stops changing its outline."""
        kinds = list(_kinds(conversation.messages))
        if len(kinds) > _MOST_ALIKE:
            kinds = [kind for _, run in groupby(kinds) for kind in islice(run, _MOST_ALIKE)]
            turns = [_shortened(_split(turn, "assistant")) for turn in _split(kinds, "user")]
            kinds = list(_shortened(turns))
        functions = [tool["function"] for tool in conversation.tools or ()]
        is_bare = not all(each.get("description") and each.get("parameters") for each in functions)
        return cls(tuple(kinds), bool(functions), is_bare, conversation.add_generation_prompt)


@dataclass(frozen=True, slots=True)
class StandIn:
    conversation: Conversation
    # What each mark stands for, in words for an error message. Reasoning has no mark, because
    # templates leave out that of earlier turns on purpose.
    marks: dict[str, str]

    @classmethod
    def of(cls, outline: Outline, reasoning: str = "Let me think.") -> "StandIn":
        marks: dict[str, str] = {}

        def mark(meaning: str) -> str:
            marks[text := f"mark{len(marks)}x"] = meaning
            return text

        messages: list[Message] = []
        unanswered: list[str] = []
        for at, kind in enumerate(outline.kinds):
            text = mark(f"a message with the role {kind.role}") if kind.has_text else ""
            message: Message = {"role": kind.role, "content": text}
            if kind.has_reasoning:
                message["reasoning_content"] = reasoning
            if kind.calls:
                unanswered = [f"call_of_{at}_{index}" for index in range(kind.calls)]
                message["tool_calls"] = [
                    _call(each, mark("a tool call"), kind.has_broken_arguments)
                    for each in unanswered
                ]
            if kind.role == "tool":
                is_stray = kind.answers_no_call or not unanswered
                message["tool_call_id"] = "call_of_none" if is_stray else unanswered.pop(0)
            messages.append(message)
        tools = None
        if outline.has_tools:
            tools = [_tool(CALLED_TOOL), _tool(mark("the tools"), outline.has_bare_tool)]
        return cls(Conversation(messages, tools, {}, outline.add_generation_prompt), marks)

    def lost_in(self, prompt: str) -> list[str]:
        shown = set(_MARK.findall(prompt))
        return [meaning for mark, meaning in self.marks.items() if mark not in shown]


def try_rendering(template: ChatTemplate, conversation: Conversation) -> str | None:
    """None if the template refuses the conversation."""
    stop_if_withdrawn()
    try:
        prompt = template.render(conversation)
    except RequestError:
        prompt = None
    # Many trials, refused ones included, move the request from the event loop to a thread.
    spend_on([prompt or repr(conversation.messages)])
    return prompt


def _kinds(messages: list[Message]) -> Iterator[Kind]:
    call_ids: set[str] = set()
    for message in messages:
        role, has_text = message["role"], bool(message["content"])
        if role == "tool":
            yield Kind(role, has_text, answers_no_call=message["tool_call_id"] not in call_ids)
        elif role == "assistant":
            calls = message.get("tool_calls", ())
            call_ids = {call["id"] for call in calls}
            is_broken = any(not isinstance(call["function"]["arguments"], dict) for call in calls)
            has_reasoning = "reasoning_content" in message
            yield Kind(role, has_text, has_reasoning, min(len(calls), _MOST_ALIKE), is_broken)
        else:
            yield Kind(role, has_text)


def _split(kinds: Iterable[Kind], role: str) -> list[tuple[Kind, ...]]:
    """Starts a new part at each message with that role."""
    parts: list[list[Kind]] = []
    for kind in kinds:
        if kind.role == role or not parts:
            parts.append([])
        parts[-1].append(kind)
    return list(map(tuple, parts))


def _shortened(parts: Sequence[tuple[T, ...]]) -> tuple[T, ...]:
    """Joins the first two parts, one of each sort in the middle, and the last two."""
    if len(parts) > 4:
        parts = [*parts[:2], *dict.fromkeys(parts[2:-2]), *parts[-2:]]
    return tuple(each for part in parts for each in part)


def _call(call_id: str, mark: str, is_broken: bool) -> dict[str, Any]:
    arguments = f'{{"port": "{mark}' if is_broken else {"port": mark}
    function = {"name": CALLED_TOOL, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def _tool(name: str, is_bare: bool = False) -> dict[str, Any]:
    port = {"type": "string", "description": "The name of a port."}
    parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    details = {} if is_bare else {"description": "Gives the tides.", "parameters": parameters}
    return {"type": "function", "function": {"name": name, **details}}
