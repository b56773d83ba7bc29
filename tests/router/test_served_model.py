"""`generate()` as a new protocol would use it: with no HTTP and no wire format."""

import os
import time

import pytest

from protocol.errors import RequestError
from router.generation.budget import Budget, Claim
from router.generation.messages import Message
from router.generation.request import ChatRequest, CompletionRequest
from router.tenants.directory import Directory
from tests.support.api_stack import HELLO, ApiStack


@pytest.fixture
def tenant():
    return Directory((), os.environ, time.monotonic).authenticate(None)


@pytest.fixture
def claim():
    with Claim(Budget("requests", 1 << 30), "") as claim:
        yield claim


@pytest.mark.parametrize("stream", [False, True])
async def test_its_deltas_are_the_reply_that_http_gives(word_model, tenant, claim, stream):
    async with ApiStack(word_model, step_ms=2) as stack:
        expected = await stack.chat(max_tokens=12)
        request = ChatRequest(
            messages=[Message(**HELLO[0])], max_tokens=12, temperature=0, stream=stream
        )
        with stack.router.model.generate(request, tenant, claim) as generation:
            deltas = [delta async for batch in generation for delta in batch]
    assert "".join(delta.text for delta in deltas) == expected.choices[0].message.content
    assert deltas[-1].finish_reason == expected.choices[0].finish_reason
    assert stream or len(deltas) == 1
    assert tenant.usage.prompt_tokens == expected.usage.prompt_tokens
    assert tenant.usage.completion_tokens == expected.usage.completion_tokens


async def test_leaving_it_early_stops_the_work(word_model, tenant, claim):
    request = CompletionRequest(prompt="good day", max_tokens=400, ignore_eos=True, stream=True)
    async with ApiStack(word_model, step_ms=20) as stack:
        with stack.router.model.generate(request, tenant, claim) as generation:
            await anext(generation)
        assert not stack.router.model.dispatcher.open_orders
        await stack.wait_until_idle()
    assert 0 < tenant.usage.completion_tokens < 400


async def test_a_request_that_cannot_be_served_raises_before_any_work(word_model, tenant, claim):
    async with ApiStack(word_model) as stack:
        with pytest.raises(RequestError, match="maximum context length"):
            stack.router.model.generate(
                CompletionRequest(prompt="good day", max_tokens=1 << 29), tenant, claim
            )
        assert not stack.orders
