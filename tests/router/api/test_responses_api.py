import openai
import pytest

from tests.support.api_stack import HELLO, WEATHER
from tests.support.stack import MODEL

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOOLS = [{"type": "function", **WEATHER["function"]}]
CITY = '{"city": "Oslo"}'
EVERYTHING = (
    f'<think>hm</think>Wait.<tool_call>{{"name": "weather", "arguments": {CITY}}}</tool_call>'
)


def respond(stack, **options):
    return stack.client.responses.create(model=MODEL, **{"temperature": 0} | options)


async def test_a_response_is_the_chat_reply_to_the_same_messages(words):
    chat = await words.chat([{"role": "system", "content": "a book"}, *HELLO], max_tokens=5)
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "good day"}]}]
    for given in ("good day", parts):
        response = await respond(words, instructions="a book", input=given, max_output_tokens=5)
        assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (7, 5)


async def test_instructions_and_a_developers_message_make_one_system_message(words):
    given = [{"role": "developer", "content": "book"}, *HELLO]
    await respond(words, instructions="a", input=given, max_output_tokens=1)
    await respond(words, instructions="a book", input=HELLO, max_output_tokens=1)
    assert words.orders[-1].packed_tokens == words.orders[-2].packed_tokens


async def test_reasoning_text_and_a_call_are_items_that_can_be_sent_back(hermes):
    with hermes.saying(EVERYTHING):
        response = await respond(hermes, input=HELLO, tools=TOOLS)
        thought, message, call = response.output
        assert (thought.content[0].text, message.content[0].text) == ("hm", "Wait.")
        assert (call.name, call.arguments, response.status) == ("weather", CITY, "completed")
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
        await respond(hermes, input=[*HELLO, *response.output, result], tools=TOOLS)
        first = (await hermes.chat(tools=[WEATHER])).choices[0].message
        await hermes.chat([*HELLO, first, {"role": "tool", "content": "sun"}], tools=[WEATHER])
    assert hermes.orders[-3].packed_tokens == hermes.orders[-1].packed_tokens


async def test_the_events_come_in_order_and_add_up_to_the_response(hermes):
    with hermes.saying(EVERYTHING):
        async with hermes.client.responses.stream(model=MODEL, input="a", tools=TOOLS) as stream:
            events = [event async for event in stream]
            final = await stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = [event.type.removeprefix("response.") for event in events]
    text_item = "output_item.added content_part.added {0}.done content_part.done output_item.done"
    assert [name for name in names if not name.endswith(".delta")] == [
        *["created", "in_progress"],
        *text_item.format("reasoning_text").split(),
        *text_item.format("output_text").split(),
        *["output_item.added", "function_call_arguments.done", "output_item.done", "completed"],
    ]
    deltas = [event for event in events if event.type.endswith(".delta")]
    texts = ["".join(e.delta for e in deltas if e.item_id == item.id) for item in final.output]
    assert texts == ["hm", "Wait.", CITY]
    assert final.usage.output_tokens_details.reasoning_tokens == 4


async def test_an_empty_reply_is_an_empty_message(hermes):
    with hermes.saying(""):
        response = await respond(hermes, input="a")
    assert ([item.type for item in response.output], response.output_text) == (["message"], "")


@pytest.mark.parametrize(
    ("option", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"tools": [{"type": "web\r\nsearch"}]}, "tools"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": TOOLS * 1025}]}, "tools"),
        ({"truncation": "middle"}, "truncation"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"text": {"format": {"type": "json_object"}}}, "text"),
    ],
)
async def test_what_cannot_be_honoured_is_named(words, option, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await respond(words, **{"input": "a"} | option)
    assert refusal.value.param == param
