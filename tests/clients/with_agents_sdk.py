"""Runs one tool loop under the OpenAI Agents SDK. Arguments: base URL, key, model."""

import sys

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI


def main(base_url, api_key, model):
    set_tracing_disabled(True)
    cities = []

    @function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "It is snowing, and 17 degrees below zero."

    # It has no instructions, as Granite's template explains tool calls only when there is no
    # system message.
    agent = Agent(
        name="forecaster",
        model=OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=base_url, api_key=api_key)),
        model_settings=ModelSettings(tool_choice="auto", temperature=0, max_tokens=48),
        tools=[get_weather],
    )
    answer = Runner.run_sync(agent, "What is the weather in Oslo?", max_turns=2).final_output
    print(cities, answer)
    assert cities == ["Oslo"]
    # The model can know this only from the tool's result.
    assert "17" in answer


if __name__ == "__main__":
    main(*sys.argv[1:])
