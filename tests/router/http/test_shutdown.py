"""A router that is told to stop: what is refused, what finishes and what is ended."""

import asyncio
import json

import pytest

from tests.support.api_stack import HELLO, ApiStack
from tests.support.stack import MODEL
from tests.support.waiting import eventually

SHORT = {"prompt": "a", "max_tokens": 40, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 2000}


async def begin(stack, *requests):
    """Returns once a worker has each of them."""
    posts = [asyncio.create_task(stack.post(*each)) for each in requests]
    await eventually(lambda: len(stack.orders) == len(posts))
    return posts


async def test_open_requests_finish_while_new_ones_are_refused(word_model):
    async with ApiStack(word_model, step_ms=20) as stack:
        stream, whole = await begin(
            stack, ("/v1/completions", SHORT | {"stream": True}), ("/v1/completions", SHORT)
        )
        draining = asyncio.create_task(stack.router.shutdown.drain(3600))
        async with stack.http.post("/v1/completions", json=SHORT) as refused:
            assert (refused.status, refused.headers["retry-after"]) == (503, "1")
            assert (await refused.json())["error"]["code"] == "shutting_down"
        statuses = {
            "/ready": 503,
            "/v2/health/ready": 503,
            f"/v2/models/{MODEL}/ready": 503,
            "/health": 200,
            "/metrics": 200,
        }
        for path, status in statuses.items():
            async with stack.http.get(path) as response:
                assert response.status == status, path
        await draining
        assert (await stream)[1][-1] == "[DONE]"
        assert (await whole)[1]["usage"]["completion_tokens"] == 40
        assert len(stack.orders) == 2


@pytest.mark.parametrize("fast_path", [True, False])
async def test_what_does_not_finish_in_time_ends_with_its_protocols_error(word_model, fast_path):
    async with ApiStack(word_model, step_ms=20, fast_path=fast_path) as stack:
        with stack.saying("a " * 2000):
            posts = await begin(
                stack,
                ("/v1/completions", ENDLESS),
                ("/v1/chat/completions", {"messages": HELLO, "stream": True}),
                ("/v1/responses", {"input": "a", "stream": True}),
                (f"/v2/models/{MODEL}/generate_stream", {"text_input": "a", "max_tokens": 2000}),
            )
            await eventually(lambda: stack.router.counts.inter_token.sum_s > 2)
            await stack.router.shutdown.drain(0)
            (status, whole), (_, chat), (_, responses), (_, triton) = await asyncio.gather(*posts)
            await stack.wait_until_idle()
    assert (status, whole["error"]["code"]) == (503, "shutting_down")
    assert chat[-1]["error"]["code"] == "shutting_down"
    assert responses[-1]["type"] == "response.failed"
    assert "shut down" in triton[-1]["error"]


async def test_a_request_whose_body_is_still_arriving_gets_the_error_too(word_model):
    async with ApiStack(word_model) as stack:
        reader, writer = await asyncio.open_connection(*stack.listener.getsockname())
        writer.write(b"POST /v1/completions HTTP/1.1\r\nconnection: close\r\n")
        writer.write(b"content-length: 100\r\n\r\n{")
        await eventually(lambda: stack.router.fast_path.open_requests)
        await stack.router.shutdown.drain(0.1)
        # The router would wait 30 s for the rest of the body before it closed the connection.
        writer.write_eof()
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
    assert head.startswith(b"HTTP/1.1 503")
    assert "before this request had finished" in json.loads(body)["error"]["message"]
