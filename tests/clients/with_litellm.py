"""Uses a cluster through four of LiteLLM's providers. Arguments: base URL, key, model."""

import json
import sys

import litellm

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def main(base_url, api_key, model):
    common = {"api_base": base_url, "api_key": api_key, "temperature": 0}
    for provider in ("openai", "hosted_vllm"):
        options = common | {"model": f"{provider}/{model}", "messages": MESSAGES, "max_tokens": 40}
        whole = litellm.completion(**options).choices[0].message.content
        chunks = list(litellm.completion(**options, stream=True))
        assert "Paris" in whole
        assert litellm.stream_chunk_builder(chunks).choices[0].message.content == whole
        forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        chunks = list(litellm.completion(**options, **forced, stream=True))
        (call,) = litellm.stream_chunk_builder(chunks).choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["city"] in ("Paris", "Lima")
        for change, expected in (
            ({"model": f"{provider}/other"}, litellm.NotFoundError),
            ({"max_tokens": 100_000}, litellm.ContextWindowExceededError),
        ):
            try:
                litellm.completion(**options | change)
            except expected:
                continue
            raise AssertionError(f"{change} was served")
    response = litellm.responses(
        **common, model=f"openai/{model}", input=MESSAGES, max_output_tokens=40
    )
    assert response.output[0].content[0].text == whole
    prompt = "The capital of France is"
    text = litellm.text_completion(
        **common, model=f"text-completion-openai/{model}", prompt=prompt, max_tokens=3
    )
    assert "Paris" in text.choices[0].text
    triton = litellm.completion(
        model=f"triton/{model}",
        api_base=f"{base_url.removesuffix('/v1')}/v2/models/{model}/generate",
        extra_headers={"Authorization": f"Bearer {api_key}"},
        messages=[{"role": "user", "content": prompt}],
        max_tokens=3,
    )
    assert "Paris" in triton.choices[0].message.content


if __name__ == "__main__":
    main(*sys.argv[1:])
