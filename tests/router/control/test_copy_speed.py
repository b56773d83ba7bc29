"""What the role policy is told of the time that KV takes to copy."""

import asyncio

import pytest

from router.control.copy_speed import CopySpeed
from tests.support.simulated import Cluster, in_virtual_time
from tests.support.workers import random_prompt


@in_virtual_time
async def test_a_slow_copy_counts_once_and_is_then_forgotten():
    cluster = Cluster(split="always")
    copy = cluster.network.copy

    async def stall(holder, reader, size_bytes):
        await asyncio.sleep(1)
        await copy(holder, reader, size_bytes)

    cluster.network.copy = stall
    await cluster.start("prefill", "decode")
    await cluster.call(random_prompt(500)).succeeded()
    await cluster.settle(within_s=10)
    workers, speed = list(cluster.routers[0].dispatcher.workers.values()), CopySpeed()

    stalled_s = speed.read_token_s(workers, now_s=0)
    assert stalled_s == pytest.approx(1 / (500 + 32_768), rel=0.05)
    assert speed.read_token_s(workers, now_s=1) == pytest.approx(stalled_s, rel=0.01)
    assert speed.read_token_s(workers, now_s=1800) < stalled_s / 50
