"""Uses a cluster as a TGI server. Arguments: its URL, a key, a prompt, and the 12 tokens that
follow it."""

import json
import sys
from functools import partial

from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def main(url, api_key, prompt, expected):
    client = InferenceClient(url, provider="hf-inference", api_key=api_key)
    assert client.health_check()
    assert client.get_endpoint_info()["max_total_tokens"] > 1000

    client = InferenceClient(url, api_key=api_key)
    generate = partial(client.text_generation, prompt, max_new_tokens=12)
    assert generate() == expected
    assert generate(return_full_text=True) == prompt + expected
    pieces = list(generate(stream=True))
    assert (len(pieces), "".join(pieces)) == (12, expected)
    assert generate(stop=[pieces[2]]) == expected[: expected.index(pieces[2])] + pieces[2]

    details = generate(details=True, decoder_input_details=True, top_n_tokens=2).details
    assert (details.finish_reason, details.generated_tokens) == ("length", 12)
    assert "".join(token.text for token in details.prefill) == prompt
    assert all(token.logprob <= 0 for token in details.prefill[1:] + details.tokens)
    assert [len(each) for each in details.top_tokens] == [2] * 12
    events = list(generate(details=True, stream=True))
    assert [each.token.id for each in events] == [token.id for token in details.tokens]
    assert events[-1].generated_text == expected
    assert events[-1].details.input_length == len(details.prefill)

    assert generate(do_sample=True, seed=1) == generate(do_sample=True, seed=1)
    held = generate(grammar={"type": "json", "value": CITY}, max_new_tokens=40)
    assert json.loads(held)["city"] in ("Paris", "Lima")
    try:
        generate(max_new_tokens=100_000)
    except ValidationError:
        pass
    else:
        raise AssertionError("a reply longer than the context was served")

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat_completion(messages, max_tokens=20, temperature=0)
    assert "Paris" in reply.choices[0].message.content


if __name__ == "__main__":
    main(*sys.argv[1:])
