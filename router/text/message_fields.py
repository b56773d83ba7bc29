"""Writes each message's fields in the form that the model's chat template reads."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Literal

from router.text.chat_template import ChatTemplate, Conversation, Message
from router.text.outline import CALLED_TOOL, Kind, Outline, StandIn, try_rendering

CallIds = Literal["as_sent", "nine_characters", "named"]

_SYSTEM, _USER, _ANSWER, _RESULT = map(Kind, ("system", "user", "assistant", "tool"))
_CALL = Kind("assistant", has_text=False, calls=1)
_TOOL_LOOP = Outline((_USER, _CALL, _RESULT), has_tools=True)
# The user's comes first, because every other outline has a user message too.
_OUTLINE_WITH_ROLE = {
    "user": Outline((_USER,)),
    "system": Outline((_SYSTEM, _USER)),
    "assistant": Outline((_USER, _ANSWER, _USER)),
}
_OUTLINES_WITH_REASONING = (
    Outline((_USER, _CALL._replace(has_reasoning=True), _RESULT), has_tools=True),
    Outline((_USER, _ANSWER._replace(has_reasoning=True), _USER)),
    Outline((_USER, _ANSWER._replace(has_reasoning=True)), add_generation_prompt=False),
)
# Mistral's templates take reasoning as a part of the content, and not under a key of its own.
_AS_PART = "content"
_REASONING_KEYS = ("thinking", "reasoning", "thought", "tool_plan", _AS_PART)
_REASONING = "The tide turns at noon."
# A template that expects a string may print a list of parts as Python or JSON would.
_PRINTED_PART = re.compile(r"""type['"]: ?['"]thinking""")
_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True, slots=True)
class MessageFields:
    """The defaults are the form that transformers documents."""

    # The roles whose content must be a list of parts, as in templates for vision models.
    roles_with_parts: frozenset[str] = frozenset()
    # Where the template looks for reasoning, if not only in `reasoning_content`.
    reasoning_key: str | None = None
    call_ids: CallIds = "as_sent"
    arguments_as_json: bool = False
    # Whether calls are rendered only in a message whose content is null.
    null_beside_calls: bool = False
    # Whether `tools` must be a list even when there are none.
    always_lists_tools: bool = False

    @classmethod
    def probe(cls, template: ChatTemplate) -> "MessageFields":
        """Departs from a default only where the template loses or refuses a text without that."""
        alone = StandIn.of(_OUTLINE_WITH_ROLE["user"]).conversation
        fields = cls(
            always_lists_tools=try_rendering(template, alone) is None
            and try_rendering(template, replace(alone, tools=[])) is not None
        )
        for role, outline in _OUTLINE_WITH_ROLE.items():
            choices = (fields, fields._with_parts(role))
            fields = next((each for each in choices if each._shows(template, outline)), fields)
        if template.takes_tools:
            # Mistral's models were trained on such ids, though not all its templates insist.
            if "[TOOL_CALLS]" in template.source:
                fields = replace(fields, call_ids="nine_characters")
            choices_for_calls = fields._choices_for_calls()
            fields = next((c for c in choices_for_calls if c._shows(template, _TOOL_LOOP)), fields)
            named = replace(fields, call_ids="named")
            if named._names_shown(template) > fields._names_shown(template) == 0:
                fields = named
        choices_for_reasoning = (replace(fields, reasoning_key=key) for key in _REASONING_KEYS)
        # Of equals, `max` takes the first.
        return max(fields, *choices_for_reasoning, key=lambda each: each._thoughts_shown(template))

    def write(self, conversation: Conversation) -> Conversation:
        if self == _USUAL:
            return conversation
        new_ids: dict[str, str] = {}
        numbers = count()
        messages = [self._write(each, new_ids, numbers) for each in conversation.messages]
        tools = conversation.tools or ([] if self.always_lists_tools else None)
        return replace(conversation, messages=messages, tools=tools)

    def _write(self, message: Message, new_ids: dict[str, str], numbers: Iterator[int]) -> Message:
        message = dict(message)
        text = message["content"]
        if message["role"] in self.roles_with_parts:
            message["content"] = [{"type": "text", "text": text}]
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                function = call["function"]
                new_ids[call["id"]] = self._call_id(call["id"], function["name"], next(numbers))
                if self.arguments_as_json and not isinstance(function["arguments"], str):
                    arguments = json.dumps(function["arguments"], ensure_ascii=False)
                    function = function | {"arguments": arguments}
                calls.append(call | {"id": new_ids[call["id"]], "function": function})
            message["tool_calls"] = calls
            if self.null_beside_calls and not text:
                message["content"] = None
        if (call_id := message.get("tool_call_id")) is not None:
            message["tool_call_id"] = new_ids.get(call_id) or self._call_id(call_id, "", 0)
        if self.reasoning_key and (reasoning := message.get("reasoning_content")):
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
            message[self.reasoning_key] = parts if self.reasoning_key == _AS_PART else reasoning
        return message

    def _call_id(self, call_id: str, name: str, number: int) -> str:
        if self.call_ids == "nine_characters" and not _NINE_CHARACTERS.fullmatch(call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        if self.call_ids == "named" and name and f"{name}:" not in call_id:
            # Kimi's templates write only the id, and rely on it to name the function.
            return f"functions.{name}:{number}"
        return call_id

    def _with_parts(self, role: str) -> "MessageFields":
        return replace(self, roles_with_parts=self.roles_with_parts | {role})

    def _choices_for_calls(self) -> Iterator["MessageFields"]:
        ids: tuple[CallIds, ...] = (self.call_ids, "nine_characters")
        for fields, call_ids, as_json, null in product(
            (self, self._with_parts("tool")), ids, (False, True), (False, True)
        ):
            yield replace(
                fields, call_ids=call_ids, arguments_as_json=as_json, null_beside_calls=null
            )

    def _prompt(self, template: ChatTemplate, stand_in: StandIn) -> str:
        return try_rendering(template, self.write(stand_in.conversation)) or ""

    def _shows(self, template: ChatTemplate, outline: Outline) -> bool:
        stand_in = StandIn.of(outline)
        return not stand_in.lost_in(self._prompt(template, stand_in))

    def _names_shown(self, template: ChatTemplate) -> int:
        """How often a called function is named, beyond where it is offered."""
        offered = self._prompt(template, StandIn.of(Outline((_USER,), has_tools=True)))
        called = self._prompt(template, StandIn.of(_TOOL_LOOP))
        return called.count(CALLED_TOOL) - offered.count(CALLED_TOOL)

    def _thoughts_shown(self, template: ChatTemplate) -> int:
        stand_ins = [StandIn.of(outline, _REASONING) for outline in _OUTLINES_WITH_REASONING]
        prompts = [self._prompt(template, each) for each in stand_ins]
        return sum(_REASONING in each and not _PRINTED_PART.search(each) for each in prompts)


_USUAL = MessageFields()
