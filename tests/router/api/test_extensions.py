"""vLLM's `return_token_ids` and Dynamo's `nvext`."""

import pytest

from protocol.tokens import order_tokens
from tests.support.api_stack import HELLO
from tests.support.word_model import EOS, ids_of

pytestmark = pytest.mark.asyncio(loop_scope="module")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
WITH_IDS = {"return_token_ids": True, "max_tokens": 12, "seed": 1, "n": 2}


async def test_each_completion_has_its_prompts_and_its_own_token_ids(words):
    prompts = [[40, 41, 42], [50, 51]]
    _, reply = await words.post(COMPLETE, WITH_IDS | {"prompt": prompts})
    _, (*chunks, _) = await words.post(COMPLETE, WITH_IDS | {"prompt": prompts, "stream": True})
    for choice in reply["choices"]:
        assert choice["token_ids"] == ids_of(choice["text"])
        parts = [e for c in chunks for e in c["choices"] if e["index"] == choice["index"]]
        assert [each["token_ids"] for each in parts] == [ids_of(each["text"]) for each in parts]
        assert [token for each in parts for token in each["token_ids"]] == choice["token_ids"]
        assert [each["prompt_token_ids"] for each in parts if "prompt_token_ids" in each] == [
            choice["prompt_token_ids"]
        ]
        assert choice["prompt_token_ids"] == prompts[choice["index"] // 2]


async def test_a_chats_ids_include_tokens_that_are_not_in_its_text(hermes):
    body, said = {"messages": HELLO, "return_token_ids": True}, "<think>the sun</think>good day"
    expected = [*hermes.tokenizer.encode(said, add_special_tokens=False).ids, EOS]
    with hermes.saying(said):
        _, reply = await hermes.post(CHAT, body)
        _, (*chunks, _) = await hermes.post(CHAT, body | {"stream": True})
    assert reply["choices"][0]["token_ids"] == expected
    assert reply["usage"]["completion_tokens"] == len(expected)
    assert [token for each in chunks for token in each["choices"][0]["token_ids"]] == expected
    prompt = list(order_tokens(hermes.orders[-1]))
    assert reply["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == prompt


async def test_nvext_sets_the_requests_own_options(words):
    nvext = {"greed_sampling": True, "ignore_eos": True, "top_k": 7, "use_raw_prompt": True}
    nvext |= {"agent_hints": {"priority": 5, "osl": 9}, "annotations": [], "cache_salt": "s"}
    status, _ = await words.post(COMPLETE, {"prompt": "river", "temperature": 1, "nvext": nvext})
    order = words.orders[-1]
    assert (status, order.priority, bool(order.cache_salt)) == (200, 5, True)
    sampling = order.sampling
    assert (sampling.temperature, sampling.top_k, list(sampling.stop_token_ids)) == (0, 7, [])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"nvext": {"use_raw_prompt": True}}, "nvext.use_raw_prompt"),
        ({"nvext": {"max_thinking_tokens": 0}}, "nvext.max_thinking_tokens"),
        ({"nvext": {"token_data": [1, 2]}}, "nvext.token_data"),
        ({"nvext": {"backend_instance_id": 0}}, "nvext.backend_instance_id"),
        ({"nvext": {"extra_fields": ["timing"]}}, "nvext.extra_fields"),
        ({"nvext": {"top_k": -5}}, "nvext.top_k"),
        ({"nvext": {"top_k": 5}, "top_k": 6}, "nvext.top_k"),
        ({"nvext": {"greed_sampling": "yes"}}, "nvext.greed_sampling"),
        # These reach the engine, and `sim` has none of them.
        ({"nvext": {"repetition_penalty": 1.5}}, "repetition_penalty"),
        ({"nvext": {"guided_regex": "a+"}}, "guided_regex"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt_logprobs": True}, "prompt_logprobs"),
    ],
)
async def test_what_is_not_honoured_is_refused_by_name(words, fields, param):
    status, reply = await words.post(CHAT, {"messages": HELLO} | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert param in reply["error"]["message"]
