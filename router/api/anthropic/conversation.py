"""Anthropic's system prompt and turns of content blocks, as the messages of a chat request."""

import re
from itertools import groupby
from typing import Literal

from msgspec import Struct

from protocol.errors import RequestError
from router.generation.messages import FunctionCall, Message, ToolCall
from router.generation.options import Json

# Clients send a thinking block's signature back unread. Nothing is signed here, but when a client
# asks not to be shown the reasoning, the reasoning follows this prefix to reach the next turn.
SIGNATURE_PREFIX = "baton:"
# Claude Code starts its system prompt with this line, and changes it with each request. If it were
# kept, no two prompts would share a prefix.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n?")


class CacheControl(Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None


class Block(Struct):
    """Every type of content block in one, so that a type that is refused can be named."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    # Of a tool_use block.
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    # Of a tool_result block.
    tool_use_id: str | None = None
    content: "str | list[Block] | Json | None" = None
    is_error: bool | None = None
    # Of a tool_reference block.
    tool_name: str | None = None
    cache_control: CacheControl | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]
    # Of a system turn: when the model stops seeing it.
    clear_at: Literal["next_user_message", "never"] | None = None


# A block, and its path in the body for errors to name.
_Placed = tuple[str, Block]


def as_messages(system: str | list[Block] | None, turns: list[Turn]) -> list[Message]:
    messages = _system_messages(_placed(system or [], "system"))
    last_user_at = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = [
        (at, turn)
        for at, turn in enumerate(turns)
        if at > last_user_at or (turn.role, turn.clear_at) != ("system", "next_user_message")
    ]
    # Consecutive turns of one role are one turn.
    for role, run in groupby(shown, lambda each: each[1].role):
        blocks = [b for at, turn in run for b in _placed(turn.content, f"messages[{at}].content")]
        if role == "assistant":
            messages.append(_assistant_message(blocks))
        else:
            messages += _user_messages(blocks) if role == "user" else _system_messages(blocks)
    return messages


def _placed(content: str | list[Block], path: str) -> list[_Placed]:
    if isinstance(content, str):
        return [(path, Block("text", content))]
    return [(f"{path}[{at}]", block) for at, block in enumerate(content)]


def _system_messages(blocks: list[_Placed]) -> list[Message]:
    texts = [_without_billing_line(_text(*each)) for each in blocks]
    text = "\n".join(filter(None, texts))
    return [Message("system", text)] if text else []


def _without_billing_line(text: str) -> str:
    return text[line.end() :] if (line := _BILLING_LINE.match(text)) else text


def _user_messages(blocks: list[_Placed]) -> list[Message]:
    messages = []
    for are_results, run in groupby(blocks, lambda each: each[1].type == "tool_result"):
        if are_results:
            messages += [_tool_message(*each) for each in run]
        else:
            messages.append(Message("user", "\n".join(_text(*each) for each in run)))
    return messages or [Message("user", "")]


def _tool_message(path: str, block: Block) -> Message:
    if block.tool_use_id is None:
        raise _lacks(path, "tool_use_id")
    if isinstance(block.content, dict):
        raise _refusal(path, "must have a string or a list of blocks as its content")
    text = "\n".join(_text(*each) for each in _placed(block.content or [], f"{path}.content"))
    # Chat templates have no flag for a tool that failed.
    text = f"Error: {text}" if block.is_error else text
    return Message("tool", text, tool_call_id=block.tool_use_id)


def _assistant_message(blocks: list[_Placed]) -> Message:
    texts, thoughts, calls = [], [], []
    for path, block in blocks:
        if block.type == "tool_use":
            if block.name is None:
                raise _lacks(path, "name")
            calls.append(ToolCall(FunctionCall(block.name, block.input), block.id))
        elif block.type == "thinking":
            thoughts.append(block.thinking or _reasoning_in(block.signature or ""))
        # Only Anthropic can read a redacted thought.
        elif block.type != "redacted_thinking":
            texts.append(_text(path, block))
    reasoning = "\n".join(filter(None, thoughts))
    return Message("assistant", "\n".join(texts), reasoning_content=reasoning, tool_calls=calls)


def _reasoning_in(signature: str) -> str:
    is_ours = signature.startswith(SIGNATURE_PREFIX)
    return signature.removeprefix(SIGNATURE_PREFIX) if is_ours else ""


def _text(path: str, block: Block) -> str:
    if block.type == "tool_reference" and block.tool_name:
        # A client's search found this tool. Deferred tools are all in the prompt already.
        return block.tool_name
    if block.type != "text":
        raise _refusal(path, f"is a block of type {block.type!r}, which is not supported here")
    if block.text is None:
        raise _lacks(path, "text")
    return block.text


def _lacks(path: str, field: str) -> RequestError:
    return _refusal(path, f"lacks the field {field}")


def _refusal(path: str, problem: str) -> RequestError:
    return RequestError(f"{path} {problem}", param=path.partition("[")[0])
