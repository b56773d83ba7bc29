"""Recovery as an HTTP client sees it, over real gRPC and NIXL."""

import asyncio

import openai
import pytest

from tests.support.stack import Stack
from tests.support.waiting import eventually
from tests.support.workers import random_prompt, worker_spec
from worker import draining
from worker.engines.sim.settings import SimSettings


def specs(folder, *roles):
    return [worker_spec(folder, role, sim=SimSettings(step_ms=5)) for role in roles]


async def status(stack):
    described = await (await stack.http.get("/v1/cluster")).json()
    pools = {pool["name"]: pool["state"] for pool in described["pools"]}
    return (await stack.http.get("/ready")).status, pools


async def test_a_sampled_stream_and_its_usage_survive_its_worker(word_model):
    async with Stack(*specs(word_model, "prefill", "decode"), split="always") as stack:
        options = {"temperature": 1, "seed": 3}
        whole = await stack.complete("a good day", 100, **options)
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        chunks = []
        async for chunk in await stack.complete("a good day", 100, **options):
            chunks.append(chunk)
            if len(chunks) == 3:
                await stack.worker("decode").close()
        *chunks, last = chunks
        assert "".join(each.choices[0].text for each in chunks) == whole.choices[0].text
        assert (chunks[-1].baton["migrations"], last.usage) == (1, whole.usage)
        assert await status(stack) == (200, {"prefill": "ready", "decode": "down"})


async def test_a_stream_with_nowhere_to_go_ends_in_an_error_and_ready_says_so(word_model):
    async with Stack(*specs(word_model, "decode"), resume_wait_s=0.1) as stack:
        stream = await stack.complete("a", 4000, stream=True)
        await stack.worker("decode").close()
        with pytest.raises(openai.APIError, match="no other worker could resume it"):
            [each async for each in stream]
        assert await status(stack) == (503, {"decode": "down"})
        assert (await stack.http.get("/health")).status == 200
        with pytest.raises(openai.InternalServerError) as refusal:
            await stack.complete("a", stream=True)
        assert refusal.value.response.headers["retry-after"] == "1"


async def test_a_draining_worker_is_not_ready_and_lends_its_streams_kv(word_model):
    async with Stack(*specs(word_model, "decode")) as stack:
        prompt = random_prompt(500)
        leaving = stack.worker("decode")
        reply = asyncio.create_task(stack.greedy(prompt, 400))
        await eventually(lambda: leaving.worker.load().context_tokens > 520)
        drained = asyncio.create_task(draining.drain(leaving.worker, finish_s=0))
        await eventually(lambda: not stack.router.model.dispatcher.fleet.ready_workers)
        assert await status(stack) == (503, {"decode": "down"})
        successor = await stack.add_worker(*specs(word_model, "decode"))
        await drained
        await leaving.close()
        moved = await reply
        assert (moved.trace["migrations"], moved.trace["transport"]) == (1, "nixl")
        assert successor.worker.load().computed_prompt_tokens == 0
        assert moved.tokens[:60] == (await stack.greedy(prompt, 60)).tokens


async def test_an_overloaded_cluster_says_429_and_when_to_come_back(word_model):
    slow = worker_spec(word_model, "decode", sim=SimSettings(prefill_tokens_per_s=100))
    async with Stack(slow, max_wait_s=1) as stack:
        first = asyncio.create_task(stack.complete(random_prompt(3000)))
        (view,) = stack.router.model.dispatcher.workers.values()
        await eventually(lambda: view.queued_tokens * view.step_costs.prefill_token_s > 10)
        with pytest.raises(openai.RateLimitError) as refusal:
            # A short one would be let past the first.
            await stack.complete(random_prompt(3000, seed=1))
        assert int(refusal.value.response.headers["retry-after"]) > 1
        first.cancel()
        await stack.wait_until_idle()
