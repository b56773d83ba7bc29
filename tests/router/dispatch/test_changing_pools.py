"""Placement and admission follow the pools as they are now, in virtual time."""

import asyncio
import dataclasses

import pytest

from protocol import worker_pb2 as pb
from tests.support.simulated import Cluster, FaultyRunner, in_virtual_time, undisturbed
from tests.support.workers import random_prompt

JSON_MODE = {"grammar": pb.Grammar(json_object=True)}


@pytest.fixture(params=["grammars can move", "grammars cannot move"])
def can_move(request, monkeypatch):
    """Simulated workers accept a grammar, and draw their usual tokens."""
    can_move = request.param == "grammars can move"
    features = {pb.FEATURE_GRAMMAR} | ({pb.FEATURE_GRAMMAR_RESUME} if can_move else set())
    open_runner = FaultyRunner.open

    async def open_with_grammars(runner):
        return dataclasses.replace(await open_runner(runner), features=frozenset(features))

    monkeypatch.setattr(FaultyRunner, "open", open_with_grammars)
    monkeypatch.setattr(FaultyRunner, "prepare", lambda *_: asyncio.sleep(0))
    return can_move


def short_open_reply(cluster, order):
    """A request of 20 tokens with no `max_tokens`, whose reply stops by itself."""
    prompt = random_prompt(20)
    stop = undisturbed(prompt, pb.Sampling(max_tokens=10))[-1]
    expected = undisturbed(prompt, pb.Sampling(max_tokens=10, stop_token_ids=[stop]))
    return cluster.call(prompt, 0, order=order, expected=expected, stop_token_ids=[stop])


def endless_open_reply(cluster, context_tokens, order=None):
    prompt = random_prompt(20)
    expected = undisturbed(prompt, pb.Sampling(max_tokens=context_tokens - 20))
    return cluster.call(prompt, 0, order=order, expected=expected)


@pytest.mark.parametrize("decode_tokens", [512, 16_384])
@pytest.mark.parametrize("order", [JSON_MODE, {}])
@in_virtual_time
async def test_an_open_reply_decodes_on_a_decode_pool_shorter_than_the_prefill_pool(
    can_move, order, decode_tokens
):
    cluster = Cluster()
    decode = await cluster.add_worker("decode", max_context_tokens=decode_tokens)
    await cluster.start("prefill")
    assert (await short_open_reply(cluster, order).succeeded()).trace.decode_worker == decode


@in_virtual_time
async def test_a_guided_reply_that_fills_its_pool_moves_only_if_its_grammar_can(can_move):
    cluster = Cluster()
    await cluster.add_worker("decode", max_context_tokens=1200)
    await cluster.start("prefill", max_context_tokens=1300)
    call = await endless_open_reply(cluster, 1300 if can_move else 1200, JSON_MODE).succeeded()
    assert call.trace.migrations == can_move
    await cluster.settle()


@pytest.mark.parametrize("gone_for_s", [0.5, 600])
@in_virtual_time
async def test_a_short_guided_request_is_served_after_the_long_pool_has_gone(can_move, gone_for_s):
    cluster = Cluster()
    long = await cluster.add_worker("decode", name="long")
    await cluster.start("decode", max_context_tokens=2048)
    cluster.kill(long)
    await asyncio.sleep(gone_for_s)
    await short_open_reply(cluster, JSON_MODE).succeeded()


@pytest.mark.parametrize("goes_before_the_request", [True, False])
@in_virtual_time
async def test_an_open_reply_ends_with_the_context_that_is_left_once_the_long_pool_has_gone(
    goes_before_the_request,
):
    cluster = Cluster(resume_wait_s=5)
    long = await cluster.add_worker("decode", name="long")
    await cluster.start("decode", max_context_tokens=1200)
    cluster.kill(long)
    await asyncio.sleep(6 if goes_before_the_request else 0.1)
    await endless_open_reply(cluster, 1200).succeeded()


@in_virtual_time
async def test_an_open_reply_waits_for_a_long_pool_that_is_restarting():
    cluster = Cluster()
    long = await cluster.add_worker("decode", name="long", max_context_tokens=1300)
    await cluster.start("decode", max_context_tokens=1200)
    cluster.kill(long)
    call = endless_open_reply(cluster, 1300)
    await asyncio.sleep(30)
    await cluster.add_worker("decode", name="long", max_context_tokens=1300)
    await call.succeeded()


@pytest.mark.parametrize(("long_role", "status"), [("decode", 503), ("prefill", 503), (None, 400)])
@in_virtual_time
async def test_a_request_is_too_long_only_if_no_configured_pool_could_take_it(long_role, status):
    cluster = Cluster(pools={"decode": "decode"} | ({"long": long_role} if long_role else {}))
    long = await cluster.add_worker(long_role or "decode", name="long")
    await cluster.start("decode", max_context_tokens=2048)
    cluster.kill(long)
    for gone_for_s in (0.5, 600):
        await asyncio.sleep(gone_for_s)
        assert (await cluster.call(random_prompt(5000)).done()).error.status == status


@in_virtual_time
async def test_a_pool_that_is_rolled_to_another_role_is_used_in_that_role():
    cluster = await Cluster(split="always").start("decode")
    old = await cluster.add_worker("decode", name="rolled")
    await asyncio.sleep(0.5)
    new = await cluster.add_worker("prefill", name="rolled")
    await cluster.drain(old)
    for seed in range(6):
        trace = (await cluster.call(random_prompt(500, seed)).succeeded()).trace
        assert (trace.prefill_worker, trace.decode_worker) == (new, "decode-0")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"kv_cache_tokens": 1024}, {"kv_cache_tokens": 8192}),
        ({"kv_cache_tokens": 1 << 16}, {"kv_cache_tokens": 2048}),
        ({"max_sequences": 1}, {"max_sequences": 8}),
        ({"max_sequences": 64}, {"max_sequences": 4}),
    ],
)
@in_virtual_time
async def test_a_resized_pool_admits_as_many_requests_as_one_that_started_at_that_size(old, new):
    async def admitted(first):
        cluster = await Cluster().start("decode", max_context_tokens=1024, **first)
        await cluster.add_worker("decode", max_context_tokens=1024, **new)
        await cluster.drain("decode-0")
        await asyncio.sleep(1)
        calls = [cluster.call(random_prompt(100, seed), 100) for seed in range(200)]
        return sum(call.error is None for call in calls)

    assert await admitted(old) == await admitted(new) < 200
