"""Uses a cluster of the real model through Anthropic's SDK. Arguments: base URL, key, model."""

import sys

import anthropic

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Lima"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Today's weather in a city", "input_schema": CITY}]


def streamed(client, **options):
    with client.messages.stream(**options) as stream:
        text = "".join(stream.text_stream)
        message = stream.get_final_message()
    assert text == "".join(block.text for block in message.content if block.type == "text")
    return message


def check_text(client, options):
    whole = client.messages.create(**options, messages=QUESTION)
    text = whole.content[0].text
    assert "Paris" in text
    assert streamed(client, **options, messages=QUESTION).content[0].text == text
    assert client.beta.messages.create(**options, messages=QUESTION).content[0].text == text
    counted = client.messages.count_tokens(model=options["model"], messages=QUESTION)
    assert counted.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    stopped = streamed(client, **options, messages=QUESTION, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    begun = stopped.content[0].text.rstrip()
    prefilled = [*QUESTION, {"role": "assistant", "content": begun}]
    assert begun + client.messages.create(**options, messages=prefilled).content[0].text == text


def check_tool_loop(client, options):
    """The model is too small to call a tool unasked, so `tool_choice` forces the calls."""
    options = options | {"tools": TOOLS}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    any_one = {"type": "any", "disable_parallel_tool_use": True}
    for choice in (any_one, {"type": "tool", "name": "weather"}):
        message = streamed(client, **options, messages=messages, tool_choice=choice)
        (call,) = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "weather")
        assert call.input["city"] in ("Paris", "Lima")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny, 21 degrees."}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    last = streamed(client, **options, messages=messages, tool_choice={"type": "none"})
    assert last.content[0].text
    assert last.usage.cache_read_input_tokens > last.usage.input_tokens


def check_errors(client, options):
    for change, expected, words in (
        ({"model": "other"}, anthropic.NotFoundError, "model: "),
        ({"system": "word " * 100_000}, anthropic.BadRequestError, "prompt is too long"),
    ):
        try:
            client.messages.create(**options | change, messages=QUESTION)
        except expected as error:
            message = error.body["error"]["message"]
        else:
            raise AssertionError(f"a request with another {list(change)} was served")
        assert words in message


def main(base_url, api_key, model):
    client = anthropic.Anthropic(
        base_url=base_url, api_key=api_key, max_retries=0, _strict_response_validation=True
    )
    options = {"model": model, "max_tokens": 40, "extra_body": {"temperature": 0}}
    for check in (check_text, check_tool_loop, check_errors):
        check(client, options)


if __name__ == "__main__":
    main(*sys.argv[1:])
