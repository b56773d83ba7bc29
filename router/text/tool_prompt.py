"""Fits a conversation's tools, calls and results to what the model's template can render."""

import hashlib
import json
import re
from dataclasses import replace
from typing import Any

from router.text.chat_template import Conversation
from router.text.dialects import HERMES

_INSTRUCTIONS = (
    "These functions are available, one on each line:\n{tools}\n"
    "To call one, write {opener}"
    '{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}{closer}'
)
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """For a template that knows nothing of tools, and would leave them out in silence."""
    messages = [_as_text(each) for each in conversation.messages]
    if conversation.tools is None and messages == conversation.messages:
        return conversation
    if conversation.tools:
        lines = "\n".join(_json(tool["function"]) for tool in conversation.tools)
        text = _INSTRUCTIONS.format(tools=lines, opener=HERMES.opener, closer=HERMES.closer)
        if messages[0]["role"] == "system":
            text = f"{messages.pop(0)['content']}\n\n{text}"
        messages.insert(0, {"role": "system", "content": text})
    return replace(conversation, messages=messages, tools=None)


def with_short_call_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates refuse any id but nine letters and digits."""
    messages = []
    for message in conversation.messages:
        if "tool_call_id" in message:
            message = message | {"tool_call_id": _short_id(message["tool_call_id"])}
        if "tool_calls" in message:
            calls = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        messages.append(message)
    return replace(conversation, messages=messages)


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if "tool_calls" not in message:
        return message
    calls = [HERMES.opener + _json(c["function"]) + HERMES.closer for c in message["tool_calls"]]
    return {"role": message["role"], "content": "\n".join([message["content"], *calls]).lstrip()}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short_id(call_id: str) -> str:
    if _MISTRAL_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
