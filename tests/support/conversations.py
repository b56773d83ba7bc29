"""Seeded conversations in which every text is unique, so that a lost one can be found."""

import json
from itertools import count

from router.generation.messages import FunctionCall, Message, ToolCall, for_template
from router.text.chat_template import Conversation

_PORT = {"type": "string", "description": "A port"}
_TIDE = {
    "name": "tide",
    "description": "The tide table",
    "parameters": {"type": "object", "properties": {"port": _PORT}, "required": ["port"]},
}
TOOLS = [{"type": "function", "function": _TIDE}]
_BARE_TOOL = {"type": "function", "function": {"name": "clock"}}


def random_conversation(rng, oddness):
    """An agent's conversation, and the texts that its prompt must hold.

    With an `oddness` of 0 it is as regular as a template's author expects. Otherwise that is the
    chance of each irregularity, such as a later system message or arguments that were cut off.
    """
    texts, messages, numbers = [], [], count()

    def text():
        texts.append(f"said{next(numbers)}here")
        return texts[-1]

    def odd():
        return rng.random() < oddness

    def add(role, content, **fields):
        if odd():
            role_of_extra = rng.choice(["system", "developer", "developer", "user", "assistant"])
            messages.append(Message(role_of_extra, "" if odd() else text()))
        if role == "assistant" and odd():
            fields["reasoning_content"] = f"thought{next(numbers)}"
        messages.append(Message(role, content, **fields))

    def call():
        arguments = json.dumps({"port": text()})
        function = FunctionCall("tide", arguments[:-2] if odd() else arguments)
        return ToolCall(function, f"call_{next(numbers)}")

    has_tools = rng.random() < 0.6
    if rng.random() < 0.6:
        add("system", text())
    for turns_left in reversed(range(rng.choice([1, 1, 2, 3, 7]))):
        add("user", text())
        for _ in range(rng.choice([0, 1, 1, 2, 6]) if has_tools else 0):
            calls = [call() for _ in range(rng.choice([2, 5]) if odd() else 1)]
            add("assistant", text() if odd() else None, tool_calls=calls)
            for each in reversed(calls) if odd() else calls:
                add("tool", text(), tool_call_id=each.id)
        if turns_left and not odd():
            add("assistant", text())
    if odd():
        messages.append(Message("developer", text()))
    tools = None
    if has_tools and not odd():
        tools = [*TOOLS, _BARE_TOOL] if odd() else TOOLS
        texts.append("tide")
    return Conversation(for_template(messages), tools), texts
