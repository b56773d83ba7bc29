"""A streamed loop of the SDK's own tool runner, on scripted workers. Arguments: base URL, model."""

import sys

import anthropic


@anthropic.beta_tool
def tide(port: str) -> str:
    """The time of high water in a port."""
    return f"high water in {port} is at noon"


def main(base_url, model):
    client = anthropic.Anthropic(
        base_url=base_url, api_key="unused", max_retries=0, _strict_response_validation=True
    )
    runner = client.beta.messages.tool_runner(
        model=model,
        messages=[{"role": "user", "content": "When can I sail?"}],
        tools=[tide],
        thinking={"type": "adaptive"},
        max_tokens=500,
        max_iterations=3,
        stream=True,
    )
    first, last = (stream.get_final_message() for stream in runner)
    thought, call = first.content
    assert (thought.thinking, call.input) == ("I need the tide.", {"port": "Cork"})
    assert (last.content[0].text, last.stop_reason) == ("Sail at noon.", "end_turn")
    assert last.usage.cache_read_input_tokens > 0


if __name__ == "__main__":
    main(*sys.argv[1:])
