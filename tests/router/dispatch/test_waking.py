"""Requests to a model that has scaled to zero, through the API."""

import asyncio

import pytest

from router.control.interface import PoolTarget
from router.control.model_state import may_wake
from tests.support.models_stack import ModelsStack
from tests.support.waiting import eventually
from tests.support.word_model import save_weightless_model

pytestmark = pytest.mark.heavy


def asleep(word_model, **router):
    pools = {"decode": {"min_replicas": 0, "max_replicas": 1, "kv_cache_tokens": 256}}
    model = {"model": str(word_model), "pools": pools, "router": router}
    return ModelsStack({"models": {"chat": model}}, without_workers=["chat"])


async def test_requests_wait_for_a_worker_which_then_judges_them(word_model):
    async with asleep(word_model) as stack:
        dispatcher = stack.router.model.dispatcher
        assert (await stack.chat("chat"))[0] == (await stack.call("/ready"))[0] == 503
        dispatcher.waking.may_wake = True
        assert (await stack.call("/ready"))[0] == 200
        # The worker will have less context than the 4,096 tokens that the configuration allows.
        asked = [{"n": 2}, {"max_tokens": None, "ignore_eos": True}, {"max_tokens": 1000}, {}]
        *waiting, leaving = (asyncio.create_task(stack.chat("chat", **each)) for each in asked)
        await eventually(lambda: dispatcher.waiting_requests == 5)
        leaving.cancel()
        await eventually(lambda: dispatcher.waiting_requests == 4)
        await stack.add_worker(stack.blueprint.pools[0])
        (_, two), (_, open_ended), (_, too_long) = await asyncio.gather(*waiting)
        assert len(two["choices"]) == 2
        assert 200 < open_ended["usage"]["total_tokens"] <= 256
        assert too_long["error"]["code"] == "context_length_exceeded"
        assert (dispatcher.waiting_requests, dispatcher.waiting_tokens) == (0, 0)


async def test_the_wait_ends_at_its_deadline_or_when_the_model_fails_to_start(word_model):
    async with asleep(word_model, wake_timeout_s=0.01) as stack:
        stack.router.model.dispatcher.waking.may_wake = True
        status, reply = await stack.chat("chat")
        assert (status, reply["error"]["code"]) == (503, "not_ready")
        assert "within 0.01 s (router.wake_timeout_s)" in reply["error"]["message"]
    async with asleep(word_model) as stack:
        dispatcher = stack.router.model.dispatcher
        dispatcher.waking.may_wake = True
        waiting = asyncio.create_task(stack.chat("chat"))
        await eventually(lambda: dispatcher.waiting_requests)
        dispatcher.waking.may_wake = False
        assert (await waiting)[0] == 503


async def test_a_first_request_is_not_refused_for_a_default_that_the_engine_lacks(tmp_path):
    model = save_weightless_model(tmp_path / "model")
    (model / "generation_config.json").write_text('{"repetition_penalty": 1.05}')
    async with asleep(model) as stack:
        dispatcher = stack.router.model.dispatcher
        dispatcher.waking.may_wake = True
        asked = [{}, {"repetition_penalty": 1.05}]
        waiting = asyncio.gather(*(stack.chat("chat", **each) for each in asked))
        await eventually(lambda: dispatcher.waiting_requests == 2)
        await stack.add_worker(stack.blueprint.pools[0])
        (status, _), (_, explicit) = await waiting
        assert status == 200
        assert explicit["error"]["param"] == "repetition_penalty"


def test_nothing_wakes_a_model_where_no_scaling_policy_runs():
    assert may_wake([PoolTarget(0, 1, 0), PoolTarget(0, 2, 0)])
    assert not may_wake([PoolTarget(0, 0, 0)])
