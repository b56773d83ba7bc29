"""Planning a step ahead. The fault simulation does it too, on half of its seeds."""

import asyncio
from itertools import pairwise

import pytest

from tests.support.simulated import Cluster, FaultyRunner, in_virtual_time, undisturbed
from tests.support.workers import make_order, random_prompt


async def overlapping(**pool):
    cluster = Cluster()
    cluster.overlaps = True
    return await cluster.start("decode", **pool)


def test_a_streams_next_step_is_queued_before_its_token_is_known(monkeypatch):
    run, tokens = FaultyRunner.run, []

    async def record(self, chunks):
        tokens.append(chunks[0].tokens[0])
        return await run(self, chunks)

    @in_virtual_time
    async def stream():
        cluster = await overlapping()
        monkeypatch.setattr(FaultyRunner, "run", record)
        await cluster.call(random_prompt(5), 10).succeeded()
        await cluster.settle()

    stream()
    # And none after the last token, which is known to be the last.
    assert tokens[1:] == [-1] * 9


@pytest.mark.parametrize("launch_s", [0.001, 0.012])
def test_a_step_is_planned_as_late_as_its_launch_allows(monkeypatch, launch_s):
    run, step_s, device, leads_s, starts_s = FaultyRunner.run, 0.04, asyncio.Lock(), [], []

    async def launch_and_run(self, chunks):
        clock = asyncio.get_running_loop().time
        planned_s = clock()
        await asyncio.sleep(launch_s)
        async with device:
            starts_s.append(clock())
            leads_s.append(clock() - planned_s)
            drawn, _ = await asyncio.gather(run(self, chunks), asyncio.sleep(step_s))
        drawn.launch_s = launch_s
        return drawn

    @in_virtual_time
    async def stream():
        cluster = await overlapping()
        monkeypatch.setattr(FaultyRunner, "run", launch_and_run)
        await cluster.call(random_prompt(5), 80).succeeded()
        await cluster.settle()

    stream()
    assert [b - a for a, b in pairwise(starts_s[-11:])] == pytest.approx([step_s] * 10)
    assert max(leads_s[-10:]) < 0.3 * step_s + 1.5 * launch_s


@in_virtual_time
async def test_a_stop_token_ends_a_stream_whose_next_step_is_under_way():
    cluster = await overlapping()
    for length in range(10, 30):
        prompt = random_prompt(length)
        whole = undisturbed(prompt, make_order(prompt).sampling)
        expected = whole[: whole.index(whole[5]) + 1]
        await cluster.call(prompt, expected=expected, stop_token_ids=whole[5:6]).succeeded()
        # What that last step computed is cached, and right.
        await cluster.call(prompt + expected + random_prompt(20)).succeeded()
    await cluster.settle()


@in_virtual_time
async def test_streams_that_outgrow_the_pool_or_leave_midway():
    cluster = await overlapping(kv_cache_tokens=256)
    calls = [cluster.call(random_prompt(20, seed), 150) for seed in range(4)]
    await asyncio.sleep(0.497)
    calls.pop(0).leave()
    for call in calls:
        await call.succeeded()
    assert cluster.load(*cluster.workers).preemptions
    await cluster.settle()
