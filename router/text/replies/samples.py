"""Sample replies, as a model's own chat template writes them."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from router.text.chat_template import ChatTemplate, Conversation, Message
from router.text.message_fields import CallIds, MessageFields
from router.text.outline import try_rendering
from router.text.replies.patterns import TAG
from router.text.replies.writing import Call

QUESTION, REASONING, ANSWER = "When is high water?", "The moon is full.", "It is at noon."
NAMES = ("look_up_tides", "book_berth")
IDS = ("a1b2c3d4e", "f5g6h7i8j")
# In alphabetical order, because some templates sort them.
SIMPLE_ARGUMENTS = {"port_name": "Kinsale", "sea_area": "Fastnet"}
_TYPES = {
    "boat": "object",
    "chart": "string",
    "days": "integer",
    "exact": "boolean",
    "marks": "array",
    "note": "string",
    "port_name": "string",
    "sea_area": "string",
}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}}
# Templates are shown less, because some fail on a schema with nested types.
_SHOWN = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A place."} for key in SIMPLE_ARGUMENTS},
    "required": ["sea_area"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Helps.", "parameters": _SHOWN}}
    for name in NAMES
]
# Each template has a name of its own for the switch.
_THINKING_ON = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")


@dataclass(frozen=True, slots=True)
class Sample:
    # The template's text from the end of the question to the reply, and the same in a real prompt.
    header: str
    generation_prompt: str
    # Up to the token that ends the turn.
    reply: str


class Samples:
    def __init__(self, template: ChatTemplate, end_tokens: Collection[str] = ()) -> None:
        self._template = template
        self._fields = MessageFields.probe(template)
        self.prompt = self._render([], {}) or ""
        plain = self._after_question([{"role": "assistant", "content": ANSWER}], {})
        self._plain_header, _, ending = plain.partition(ANSWER)
        # What follows a plain answer. Its first tag may close the answer, and not the turn.
        self.ending_tags = TAG.findall(ending)[:3]
        # Not every token that ends a turn looks like a tag.
        odd_ends = [word for word in ending.split()[:1] if len(word) > 2 and not TAG.match(word)]
        self._end_tokens = [*filter(None, end_tokens), *odd_ends]
        prompt = shared_start(self._plain_header, self._after_question([], {}))
        # What the model writes before an answer that has no thought.
        self.answer_opener = self._plain_header.removeprefix(prompt).strip()

    def of_calls(self, calls: Sequence[Call], *, with_thought: bool = False) -> list[Sample]:
        """Empty if the template cannot write all these calls. Each is a guess at the header."""
        ids: tuple[CallIds, ...] = ("as_sent", "named")
        message: Message = {"role": "assistant", "content": ""}
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, (name, arguments) in zip(IDS, calls, strict=False)
        ]
        if with_thought:
            message["reasoning_content"] = REASONING
        variables = _THINKING_ON if with_thought else {}
        for call_ids, as_json, null in product(ids, (False, True), (False, True)):
            fields = replace(
                self._fields, call_ids=call_ids, arguments_as_json=as_json, null_beside_calls=null
            )
            text = self._after_question([message], variables, fields)
            if all(name in text for name, _ in calls):
                # An id that stands alone is the template's own addition.
                text = re.sub(rf" (?:{'|'.join(IDS)})(?=\s|<|\Z)", "", text)
                last_value = text.rfind(SIMPLE_ARGUMENTS["sea_area"])
                return self._samples(text, last_value, variables, self.ending_tags)
        return []

    def of_thought(self) -> Iterator[Sample]:
        """A thought and then an answer, if the template can write one."""
        message: Message = {"role": "assistant", "content": ANSWER}
        blocks = [{"type": "thoughts", "text": REASONING}, {"type": "response", "text": ANSWER}]
        for given in ({"reasoning_content": REASONING}, {"content": {"blocks": blocks}}):
            text = self._after_question([message | given], _THINKING_ON)
            if 0 <= text.find(REASONING) < text.find(ANSWER) and "blocks" not in text:
                yield from self._samples(text, text.find(ANSWER), _THINKING_ON, [])

    def reacts_to(self, opener: str, closer: str) -> bool:
        """Whether the template asks for such a thought, opens one, or removes an earlier one."""
        prompts = (self.prompt, self._render([], _THINKING_ON) or "")
        earlier = {"role": "assistant", "content": f"{opener}{REASONING}{closer}{ANSWER}"}
        later = self._render([earlier, {"role": "user", "content": QUESTION}], {}) or ""
        is_removed = ANSWER in later and REASONING not in later
        return is_removed or any(opener in each for each in prompts)

    def _samples(
        self, text: str, last_value: int, variables: dict[str, Any], tags: list[str]
    ) -> list[Sample]:
        ends = (text.find(each, max(0, last_value)) for each in (*self._end_tokens, *tags))
        text = text[: min((at for at in ends if at >= 0), default=len(text))]
        prompt = self._after_question([], variables)
        headers = [shared_start(text, each) for each in (prompt, self._plain_header)]
        return [Sample(each, prompt, text[len(each) :]) for each in dict.fromkeys(headers)]

    def _after_question(
        self, reply: list[Message], variables: dict[str, Any], fields: MessageFields | None = None
    ) -> str:
        text = self._render(reply, variables, fields) or ""
        return text.rpartition(QUESTION)[2] if QUESTION in text else ""

    def _render(
        self, reply: list[Message], variables: dict[str, Any], fields: MessageFields | None = None
    ) -> str | None:
        messages = [{"role": "user", "content": QUESTION}, *reply]
        tools = _TOOLS if self._template.takes_tools else None
        conversation = Conversation(messages, tools, variables, add_generation_prompt=not reply)
        return try_rendering(self._template, (fields or self._fields).write(conversation))


def shared_start(text: str, other: str) -> str:
    """What both begin with, but not half of a tag."""
    differences = (at for at, char in enumerate(text) if char != other[at : at + 1])
    shared = text[: next(differences, None)]
    return shared if shared == other else _UNFINISHED_TAG.sub("", shared)
