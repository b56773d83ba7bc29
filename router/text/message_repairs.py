"""Ways to rearrange a conversation that a chat template refuses, or renders only in part.

Each keeps every text, and leaves alone a conversation that it does not apply to.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, takewhile

from router.text.chat_template import Conversation, Message
from router.text.tool_prompt import calls_as_text, result_as_text, with_tools_listed

Repair = Callable[[Conversation], Conversation]
_Messages = list[Message]

_NO_PARAMETERS = {"type": "object", "properties": {}}
# Some templates refuse a message that is quite empty.
_FILLER = " "


def _of_messages(rearrange: Callable[[_Messages], _Messages]) -> Repair:
    return lambda conversation: replace(conversation, messages=rearrange(conversation.messages))


def _of_each_message(change: Callable[[Message], Message]) -> Repair:
    return _of_messages(lambda messages: list(map(change, messages)))


def _complete_tools(conversation: Conversation) -> Conversation:
    tools = []
    for tool in conversation.tools or ():
        function = dict(tool["function"])
        function["description"] = function.get("description") or ""
        function["parameters"] = function.get("parameters") or _NO_PARAMETERS
        tools.append(tool | {"function": function})
    return replace(conversation, tools=tools or None)


def _wrap_broken_arguments(message: Message) -> Message:
    """The model still sees what it wrote, to which the tool's complaint refers."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        if not isinstance(arguments := call["function"]["arguments"], dict):
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            call = call | {"function": call["function"] | {"arguments": {"invalid_json": text}}}
        calls.append(call)
    return message | {"tool_calls": calls}


def _name_results(messages: _Messages) -> _Messages:
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message = {"name": names.get(message["tool_call_id"], "")} | message
        named.append(message)
    return named


def _join_first_system_messages(messages: _Messages) -> _Messages:
    first = _first_system_messages(messages)
    return [_joined(first), *messages[len(first) :]] if first else messages


def _later_system_messages_as_user(messages: _Messages) -> _Messages:
    """They stay where they are. Moving them to the top would spoil the cached prefix each time."""
    first = _first_system_messages(messages)
    return first + _system_messages_as_user(messages[len(first) :])


def _system_messages_as_user(messages: _Messages) -> _Messages:
    """Each joins the user message after it, and never comes between a call and its results."""
    result: _Messages = []
    waiting: _Messages = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message)
            continue
        if waiting and message["role"] != "tool":
            if message["role"] == "user":
                message = _joined([*waiting, message]) | {"role": "user"}
            else:
                result.append(_joined(waiting) | {"role": "user"})
            waiting = []
        result.append(message)
    return [*result, _joined(waiting) | {"role": "user"}] if waiting else result


def _drop_empty_messages(messages: _Messages) -> _Messages:
    """The last one stays, since it says whose turn it is."""
    kept = [m for m in messages[:-1] if m["content"] or m["role"] == "tool" or "tool_calls" in m]
    return kept + messages[-1:]


def _join_neighbours(messages: _Messages) -> _Messages:
    """Joins consecutive messages of one role, except for tool results."""
    result: _Messages = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        result += run if role == "tool" else [_joined(run)]
    return result


def _reasoning_into_text_beside_calls(message: Message) -> Message:
    """gpt-oss renders either of the two as its analysis, and refuses a message that has both."""
    if not ("tool_calls" in message and "reasoning_content" in message and message["content"]):
        return message
    message = dict(message)
    message["content"] = f"{message.pop('reasoning_content')}\n\n{message['content']}"
    return message


def _text_apart_from_earlier_calls(messages: _Messages) -> _Messages:
    """Only in the turns that the model has finished with an answer."""
    answers = (
        at for at, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m
    )
    end = max(answers, default=0)
    return _text_apart_from_calls(messages[:end]) + messages[end:]


def _text_apart_from_calls(messages: _Messages) -> _Messages:
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            result.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        result.append(message)
    return result


def _one_call_at_a_time(messages: _Messages) -> _Messages:
    """Each call gets a message of its own, followed by its result."""
    result: _Messages = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        results: dict[str, _Messages] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at]["tool_call_id"], []).append(messages[at])
            at += 1
        for call in message["tool_calls"]:
            result += [message | {"tool_calls": [call]}, *results.pop(call["id"], ())]
            message = {"role": "assistant", "content": ""}
        result += [each for unmatched in results.values() for each in unmatched]
    return result


def _fill_missing_turns(messages: _Messages) -> _Messages:
    """For templates in which the user speaks first, and every tool result gets an answer."""
    result = []
    previous = "system"
    for message in messages:
        if message["role"] == "assistant" and previous in ("system", "assistant"):
            result.append({"role": "user", "content": _FILLER})
        elif message["role"] == "user" and previous == "tool":
            result.append({"role": "assistant", "content": _FILLER})
        result.append(message)
        previous = message["role"]
    return result


def _stray_results_as_text(messages: _Messages) -> _Messages:
    """For results that follow no call, as when a client has cut off the start of its history."""
    result = []
    follows_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message
        result.append(message if follows_call else result_as_text(message))
    return result


def _first_system_messages(messages: _Messages) -> _Messages:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _joined(messages: _Messages) -> Message:
    joined = {key: value for message in messages for key, value in message.items()}
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(message[key] for message in messages if message.get(key))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return joined


# From the slightest change to the greatest. After all of them, a conversation is only texts that
# the user and the assistant say in turn.
REPAIRS: tuple[Repair, ...] = (
    _complete_tools,
    _of_each_message(_wrap_broken_arguments),
    _of_messages(_name_results),
    _of_messages(_join_first_system_messages),
    _of_messages(_later_system_messages_as_user),
    _of_messages(_stray_results_as_text),
    _of_messages(_drop_empty_messages),
    _of_messages(_join_neighbours),
    _of_each_message(_reasoning_into_text_beside_calls),
    _of_messages(_text_apart_from_earlier_calls),
    _of_messages(_text_apart_from_calls),
    _of_messages(_one_call_at_a_time),
    _of_messages(_fill_missing_turns),
    _of_messages(_system_messages_as_user),
    _of_each_message(calls_as_text),
    _of_each_message(result_as_text),
    with_tools_listed,
    # The last few repairs may have made new system messages and new neighbours.
    _of_messages(lambda messages: _join_neighbours(_system_messages_as_user(messages))),
)
