"""Uses a cluster as a LangChain application would. Arguments: base URL, key, model."""

import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    city: Literal["Paris", "Lima"]


@tool
def weather(city: Literal["Paris", "Lima"]) -> str:
    """Today's weather in a city."""
    return "sunny"


def main(base_url, api_key, model):
    options = {"base_url": base_url, "api_key": api_key, "model": model, "temperature": 0}
    for responses_api in (False, True):
        chat = ChatOpenAI(
            **options, max_tokens=40, stream_usage=True, use_responses_api=responses_api
        )
        whole = chat.invoke(QUESTION)
        first, *rest = chat.stream(QUESTION)
        streamed = sum(rest, first)
        assert "Paris" in whole.text
        assert streamed.text == whole.text
        assert streamed.usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"]
        for method in ("json_schema", "function_calling"):
            assert isinstance(
                chat.with_structured_output(Capital, method=method).invoke(QUESTION), Capital
            )
        asked = HumanMessage("How is the weather in Paris?")
        first, *rest = chat.bind_tools([weather], tool_choice="weather").stream([asked])
        called = sum(rest, first)
        (call,) = called.tool_calls
        assert (
            chat.bind_tools([weather]).invoke([asked, called, weather.invoke(call)]).usage_metadata
        )
    texts = OpenAI(**options, max_tokens=4).batch(["The capital of France is", "1, 2, 3,"])
    assert ("Paris" in texts[0], "4" in texts[1]) == (True, True), texts


if __name__ == "__main__":
    main(*sys.argv[1:])
