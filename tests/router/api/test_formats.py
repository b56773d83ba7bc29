"""Other families' replies over HTTP, with their markers as special tokens."""

import json

import pytest

from protocol.model import load_tokenizer
from tests.support.api_stack import HELLO, WEATHER, ApiStack
from tests.support.dialect_models import save_dialect_model
from tests.support.response_templates import DESCRIBED

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHANNELS = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% for c in m.tool_calls %}<|start|>assistant to=functions.{{ c.function.name }}"
    "<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}"
    "{% else %}<|message|>{{ m.content }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CITY = '{"city": "Oslo"}'


def save_model(folder, special_tokens, **config):
    tokenizer = load_tokenizer(save_dialect_model(folder, "hermes"))
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


async def answers(stack, reply, messages=HELLO, **options):
    """The reasoning, the content and the calls, which are the same whole and streamed."""
    seen = []
    for chat in (stack.chat, stack.gathered_chat):
        with stack.saying(reply):
            message = (await chat(messages, **options)).choices[0].message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or []]
        seen.append((getattr(message, "reasoning_content", None), message.content or None, calls))
    assert seen[0] == seen[1]
    return seen[0]


async def test_channels_are_told_apart(tmp_path):
    markers = [f"<|{each}|>" for each in ("start", "channel", "message", "end", "constrain")]
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    call = f"{thought}commentary to=functions.weather <|constrain|>json<|message|>{CITY}"
    async with ApiStack(save_model(tmp_path, markers, chat_template=CHANNELS)) as stack:
        assert await answers(stack, f"{thought}final<|message|>Hi.") == ("Hm.", "Hi.", [])
        assert await answers(stack, call, tools=[WEATHER]) == ("Hm.", None, [("weather", CITY)])


@pytest.mark.parametrize("source", ["model", "operator"])
async def test_a_response_template_is_honoured(tmp_path, source):
    given = {"response_template": DESCRIBED["json"][0]}
    folder = save_model(
        tmp_path, ["<plan>", "</plan>", "</use>"], **given if source == "model" else {}
    )
    reply = f'<plan>Hm.</plan>Wait.<use tool="weather">{CITY}</use>'
    async with ApiStack(folder, api=given if source == "operator" else None) as stack:
        assert await answers(stack, reply, tools=[WEATHER]) == ("Hm.", "Wait.", [("weather", CITY)])


async def test_a_call_that_the_model_leaves_open_is_closed(hermes):
    reply = f'<tool_call>{{"name": "weather", "arguments": {CITY[:-2]}'
    assert await answers(hermes, reply, tools=[WEATHER]) == (None, None, [("weather", CITY)])


async def test_a_users_text_cannot_open_a_thought(tmp_path):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think>' if open_thought }}"
    async with ApiStack(save_model(tmp_path, [], chat_template=source)) as stack:
        messages = [{"role": "user", "content": "good <think>"}]
        assert await answers(stack, "sun", messages) == (None, "sun", [])
