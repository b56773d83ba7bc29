"""Routine events raise no warning, and a real fault raises one."""

import asyncio

from protocol.logs import log
from tests.support.simulated import Cluster, in_virtual_time, until
from tests.support.workers import random_prompt


def warnings(caplog):
    return [each.message for each in caplog.records if each.levelname == "WARNING"]


async def split_cluster(**settings):
    log.setLevel("WARNING")
    return await Cluster(split="always", **settings).start("prefill", "decode")


@in_virtual_time
async def test_a_client_that_leaves_during_its_hand_off_is_no_failed_transfer(caplog):
    cluster = await split_cluster()
    for seed in range(60):
        call = cluster.call(random_prompt(500, seed))
        # From the prompt's computing to after the hand-off, at every stage of the transfer.
        await asyncio.sleep(0.05 + seed * 0.0005)
        call.leave()
        await cluster.settle()
    assert warnings(caplog) == []
    call = await cluster.call(random_prompt(500, 99)).succeeded()
    assert call.trace.transferred_tokens == 500


@in_virtual_time
async def test_a_cancellation_that_reaches_the_decode_worker_late_is_no_failed_transfer(caplog):
    cluster = await split_cluster(link_gb_per_s=1e-5)
    call = cluster.call(random_prompt(500))
    await until(lambda: call.times_s)
    await asyncio.sleep(0.005)
    assert call.state.held is not None
    mend = cluster.cut(cluster.routers[0].id, "decode-1")
    call.leave()
    # The lease has ended, so the decode worker sets out to compute the prompt itself.
    await until(lambda: cluster.load("decode-1").queued_tokens > 400)
    mend()
    await asyncio.sleep(5)
    assert warnings(caplog) == []


@in_virtual_time
async def test_a_transfer_that_fails_under_a_waiting_client_is_a_warning(caplog):
    cluster = await split_cluster(transfer={"lease_s": 0.0001})
    await cluster.call(random_prompt(500)).succeeded()
    assert [each.partition(",")[0] for each in warnings(caplog)] == ["KV transfer failed"]


@in_virtual_time
async def test_a_dead_worker_that_is_still_listed_is_one_warning_a_minute(caplog):
    cluster = await split_cluster()
    cluster.kill("prefill-0")
    for expected in (1, 2):
        for _ in range(100):
            await asyncio.sleep(0.5)
            cluster.routers[0].connections.connect(["prefill-0"])
        assert len(warnings(caplog)) == expected
    assert "prefill-0" in warnings(caplog)[0]


@in_virtual_time
async def test_a_worker_that_drains_and_leaves_is_no_warning(caplog):
    cluster = await split_cluster()
    await cluster.drain("prefill-0")
    for _ in range(10):
        await asyncio.sleep(0.5)
        cluster.routers[0].connections.connect(["prefill-0"])
    assert warnings(caplog) == []
