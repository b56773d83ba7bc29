"""Writes tools, calls and results as plain text, for a template that would leave them out."""

import json
from dataclasses import replace
from typing import Any

from router.text.chat_template import Conversation, Message
from router.text.control_tokens import disarm_routers_tags

_LISTING = "These functions are available, one on each line:\n"
# The Hermes format, which most models can follow from an example.
_CALL = "<tool_call>{}</tool_call>"
_HOW_TO_CALL = "\nTo call one, write " + _CALL.format(
    '{"name": "the function", "arguments": {"a parameter": "its value"}}'
)


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """For a template that knows nothing of tools."""
    given = conversation.messages
    if conversation.tools is None and not any(
        "tool_calls" in m or m["role"] == "tool" for m in given
    ):
        return conversation
    messages = [
        calls_as_text(each) if each["role"] == "assistant" else result_as_text(_disarmed(each))
        for each in given
    ]
    return with_tools_listed(replace(conversation, messages=messages), _HOW_TO_CALL)


def with_tools_listed(conversation: Conversation, ending: str = "") -> Conversation:
    """Moves the tools into the system message."""
    messages = list(conversation.messages)
    if conversation.tools:
        text = _LISTING + "\n".join(_json(tool["function"]) for tool in conversation.tools) + ending
        if messages[0]["role"] == "system":
            text = f"{messages.pop(0)['content']}\n\n{text}"
        messages.insert(0, {"role": "system", "content": text})
    return replace(conversation, messages=messages, tools=None)


def calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [_CALL.format(_json(call["function"])) for call in message["tool_calls"]]
    return {"role": message["role"], "content": "\n".join([message["content"], *calls]).lstrip()}


def result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}


def _disarmed(message: Message) -> Message:
    return message | {"content": disarm_routers_tags(message["content"])}


def _json(value: Any) -> str:
    return disarm_routers_tags(json.dumps(value, ensure_ascii=False))
