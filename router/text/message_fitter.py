"""Adapts a conversation to the model's chat template, so that all of its text reaches the model.

A conversation that the template renders in full is left as it is. Any other gets the fewest
repairs with which a stand-in of the same outline is rendered in full.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from protocol.errors import RequestError
from router.text.chat_template import ChatTemplate, Conversation
from router.text.message_fields import MessageFields
from router.text.message_repairs import REPAIRS, Repair
from router.text.outline import Kind, Outline, StandIn, try_rendering
from router.text.tool_prompt import with_tools_as_text

# Together these bound the cache to a few MiB. Real outlines have up to a few dozen messages.
_CACHED_OUTLINES = 512
_MOST_CACHED_MESSAGES = 128
_EVERY_KIND = Outline(
    (
        *map(Kind, ("system", "user", "assistant", "user")),
        Kind("assistant", has_text=False, has_reasoning=True, calls=1),
        Kind("tool"),
    ),
    has_tools=True,
)


class MessageFitter:
    """Any thread may use it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._fields = MessageFields.probe(template)
        self._cached_repairs = lru_cache(_CACHED_OUTLINES)(self._find_repairs)
        self._is_left_alone = lru_cache(_CACHED_OUTLINES)(self._needs_no_fitting)

    def fit(self, conversation: Conversation) -> Conversation:
        """Raises RequestError if the template would leave out some text whatever is done."""
        if not self._template.takes_messages:
            return conversation
        messages = conversation.messages
        if conversation.tools is None and len(messages) <= _MOST_CACHED_MESSAGES:
            # Most conversations are only roles and texts, and their roles are a quicker key.
            roles = tuple([each["role"] for each in messages if len(each) == 2 and each["content"]])
            is_plain = len(roles) == len(messages)
            if is_plain and self._is_left_alone(roles, conversation.add_generation_prompt):
                return conversation
        if not self._template.takes_tools:
            conversation = with_tools_as_text(conversation)
        outline = Outline.of(conversation)
        is_small = len(outline.kinds) <= _MOST_CACHED_MESSAGES
        repairs = self._cached_repairs(outline) if is_small else self._find_repairs(outline)
        if repairs is None and conversation.variables:
            # The template may depend on one of the request's own variables.
            repairs = self._find_repairs(outline, conversation.variables)
        # If it refuses the conversation in every form, rendering will report its own words.
        return self._repaired(conversation, repairs or ())

    def sample_prompt(self) -> str:
        """A prompt with every kind of message, which shows the markers that the template writes."""
        try:
            return self._template.render(self.fit(StandIn.of(_EVERY_KIND).conversation))
        except RequestError:
            return ""

    def _needs_no_fitting(self, roles: tuple[str, ...], add_generation_prompt: bool) -> bool:
        messages = [{"role": role, "content": "text"} for role in roles]
        conversation = Conversation(messages, None, {}, add_generation_prompt)
        repairs = self._cached_repairs(Outline.of(conversation))
        return repairs == [] and self._fields.write(conversation) is conversation

    def _repaired(self, conversation: Conversation, repairs: Sequence[Repair]) -> Conversation:
        for repair in repairs:
            conversation = repair(conversation)
        return self._fields.write(conversation)

    def _find_repairs(
        self, outline: Outline, variables: dict[str, Any] | None = None
    ) -> Sequence[Repair] | None:
        """None if the template refuses the stand-in with any repairs."""
        stand_in = StandIn.of(outline)
        stand_in.conversation.variables.update(variables or {})
        repairs: list[Repair] = []
        lost = last_lost = self._lost(stand_in, repairs)
        conversation = stand_in.conversation
        for repair in REPAIRS:
            if lost == []:
                break
            if (repaired := repair(conversation)) != conversation:
                conversation = repaired
                repairs.append(repair)
                lost = self._lost(stand_in, repairs)
                last_lost = lost or last_lost
        if lost != []:
            if last_lost:
                message = f"the model's chat template would leave {last_lost[0]} out of the prompt"
                raise RequestError(message, param="messages")
            return None
        for repair in reversed(repairs[:-1]):
            fewer = [each for each in repairs if each is not repair]
            if self._lost(stand_in, fewer) == []:
                repairs = fewer
        return repairs

    def _lost(self, stand_in: StandIn, repairs: Sequence[Repair]) -> list[str] | None:
        """What the prompt lacks after these repairs. None if the template refuses it."""
        prompt = try_rendering(self._template, self._repaired(stand_in.conversation, repairs))
        return None if prompt is None else stand_in.lost_in(prompt)
