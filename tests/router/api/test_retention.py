"""`prompt_cache_retention` and `cache_control`, from the request to the workers' caches."""

from unittest import mock

import pytest

from tests.support.api_stack import HELLO, ApiStack, bearer
from tests.support.workers import random_prompt
from worker.engines.paged import engine

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BOOK = "good day " * 100
BRIEF, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
WISHES = [
    (CHAT, "prompt_cache_retention", {"messages": HELLO, "prompt_cache_retention": "24h"}),
    (RESPONSES, "prompt_cache_retention", {"input": "day", "prompt_cache_retention": "24h"}),
    (MESSAGES, "cache_control", {"messages": HELLO, "cache_control": BRIEF}),
]


def text(words, mark=None):
    return {"type": "text", "text": words, "cache_control": mark}


async def ignored(stack, path, body, tenant=None):
    """What the response's header says was ignored."""
    body = {"max_tokens": 2, "max_output_tokens": 2} | body
    async with stack.http.post(path, json=body, headers=tenant and bearer(tenant)) as response:
        assert response.status == 200, await response.text()
        await response.read()
        return response.headers.get("X-Baton-Ignored-Options")


def kept(stack):
    """By duration, the text of the last order's retained prefix, or None for all of it."""
    order = stack.orders[-1]
    tokens = memoryview(order.packed_tokens).cast("I").tolist()
    return {
        each.duration_s: stack.tokenizer.decode(tokens[: each.tokens], False) or None
        for each in order.retentions
    }


async def test_a_retained_prompt_is_still_cached_after_traffic_that_evicts_any_other(word_model):
    async with ApiStack(word_model) as stack:

        async def cached_tokens(name, **options):
            messages = [{"role": "user", "content": f"{name} {BOOK}"}]
            reply = await stack.chat(messages, max_tokens=2, **options)
            return reply.usage.prompt_tokens_details.cached_tokens

        await cached_tokens("good", prompt_cache_retention="24h")
        await cached_tokens("day")
        for seed in range(12):
            await stack.complete(random_prompt(1000, seed), 2)
        assert await cached_tokens("day") == 0
        assert await cached_tokens("good") >= 192


async def test_a_mark_covers_what_comes_before_it(word_model):
    system = [text(BOOK, HOUR)]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("river", BRIEF)]}
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    turns = [
        {"role": "user", "content": [text("open book", BRIEF)]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, text("sun")]},
    ]
    async with ApiStack(word_model) as stack:
        assert await ignored(stack, MESSAGES, {"system": system, "messages": turns}) is None
        prompt, prefixes = stack.last_prompt(), kept(stack)
        assert prefixes[3600].rstrip() == prompt[: prompt.index("open book")].rstrip()
        assert prefixes[300].rstrip() == prompt[: prompt.index("sun")].rstrip()
        await ignored(stack, MESSAGES, {"messages": turns[:1]})
        assert kept(stack) == {300: None}
        await ignored(stack, MESSAGES, {"messages": HELLO})
        assert kept(stack) == {}
        body = {"messages": HELLO, "max_tokens": 2, "cache_control": BRIEF | {"ttl": "2h"}}
        status, reply = await stack.post(MESSAGES, body)
        assert status == 400
        assert "cache_control.ttl" in reply["error"]["message"]


async def test_each_tenant_has_its_own_quota_and_one_with_none_is_told(word_model):
    tenants = {"a": {}, "b": {"cache_retention_share": 0.5}, "c": {"cache_retention_share": 0}}
    async with ApiStack(word_model, tenants=tenants) as stack:
        for path, param, body in WISHES:
            for tenant, shares in (("a", [0.25 / 3]), ("b", [0.5]), ("c", [])):
                assert await ignored(stack, path, body, tenant) == (None if shares else param)
                assert [each.share for each in stack.orders[-1].retentions] == shares


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_that_cannot_retain_serves_the_request_and_says_so(word_model, stream):
    with mock.patch.object(engine, "FEATURE_RETENTION", engine.FEATURE_SEED):
        async with ApiStack(word_model) as stack:
            for path, param, body in WISHES:
                assert await ignored(stack, path, body | {"stream": stream}) == param


async def test_no_value_that_the_first_release_accepted_is_refused(word_model):
    async with ApiStack(word_model) as stack:
        for values, named in (
            ([None, "in_memory", "in-memory"], None),
            (["1h", 5, {"ttl": 1}], "prompt_cache_retention"),
        ):
            for value in values:
                body = {"messages": HELLO, "prompt_cache_retention": value}
                assert await ignored(stack, CHAT, body) == named
                assert kept(stack) == {}
