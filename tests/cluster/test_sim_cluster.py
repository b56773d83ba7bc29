"""Several routers and workers on Ray, behind HAProxy."""

import asyncio
import os
import signal

import aiohttp
import psutil
import pytest

from cluster.tools.bench.sweep import Target, sweep
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import Workload
from router.settings import SloSettings
from tests.support.cluster import run_cluster
from tests.support.waiting import wait_until
from tests.support.workers import random_prompt

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, word_model):
    config = {
        "model": str(word_model),
        "served_name": "tiny",
        "engine": "sim",
        "sim": {"step_ms": 50},
        # Not the address that Ray itself uses.
        "router": {"min_replicas": 2, "host": "127.0.0.2", "split": "always"},
        "pools": {"prefill": {"min_replicas": 2}, "wide": {"role": "decode"}},
    }
    with run_cluster(tmp_path_factory.mktemp("sim"), config) as cluster:
        yield cluster


def complete(cluster, prompt, **options):
    return cluster.client.completions.create(model="tiny", prompt=prompt, temperature=0, **options)


def test_the_cluster_lists_each_replica(cluster):
    described = cluster.get("/v1/cluster")
    assert [each["pool"] for each in described["workers"]] == ["prefill", "prefill", "wide"]
    pids = {each["pid"] for each in described["workers"] + described["routers"]}
    assert len(pids) == 5
    assert pids <= {each.pid for each in cluster.processes()}
    assert (cluster.get("/health"), cluster.get("/ready")) == (
        {"status": "ok"},
        {"status": "ready", "workers": 3},
    )


def test_a_request_passes_none_of_serves_layers(cluster):
    """They would obey this header, and give up before the first step."""
    headers = {"X-Request-Timeout-Seconds": "0.001"}
    assert complete(cluster, "a", max_tokens=3, extra_headers=headers).usage.completion_tokens == 3


def test_a_prefix_is_sent_to_the_worker_that_has_it_by_either_router(cluster):
    for seed in range(4):
        stem = random_prompt(320, seed)
        before = sum(each["cached_blocks"] for each in cluster.workers("prefill"))
        first = complete(cluster, [*stem, 7], max_tokens=5)
        assert sum(each["cached_blocks"] for each in cluster.workers("prefill")) == before + 10
        for ending in (8, 9):
            later = complete(cluster, [*stem, ending], max_tokens=1)
            assert later.baton["prefill_worker"] == first.baton["prefill_worker"]
            assert later.usage.prompt_tokens_details.cached_tokens == 320


async def test_hundreds_of_streams_run_at_once_and_stop_when_their_clients_go(cluster):
    # Far above Serve's default limit of 5 requests for a replica and 100 for a proxy's queue.
    streams = 400
    body = {"prompt": "a", "max_tokens": 4000, "stream": True}

    async def open_stream(session):
        response = await session.post(f"{cluster.url}/v1/completions", json=body)
        await response.content.readuntil(b"\n\n")
        await response.content.readuntil(b"\n\n")
        return response

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        responses = await asyncio.gather(*(open_stream(session) for _ in range(streams)))
        wait_until(lambda: cluster.workers("decode")[0]["active_requests"] == streams)
        for response in responses:
            response.close()
    await asyncio.to_thread(cluster.wait_until_idle)


@pytest.mark.slow
async def test_a_flood_restarts_no_replica(cluster):
    def pids():
        described = cluster.get("/v1/cluster")
        return {each["pid"] for each in described["workers"] + described["routers"]}

    before = pids()
    flood = Traffic(Workload(2000, 20), most_requests=10_000)
    target = Target(cluster.url, token_ids=True)
    (run,) = (await sweep(target, flood, [Load(concurrency=1500)], SloSettings())).runs
    assert (run.summary.failed, run.summary.completed > 0, run.summary.rejected > 0) == (
        0,
        True,
        True,
    )
    assert pids() == before
    await asyncio.to_thread(cluster.wait_until_idle)


def test_a_killed_worker_costs_no_token_and_is_replaced(cluster):
    expected = complete(cluster, "a", max_tokens=30).choices[0].text
    (victim,) = cluster.workers("decode")
    text = ""
    for number, chunk in enumerate(complete(cluster, "a", max_tokens=30, stream=True)):
        text += chunk.choices[0].text
        if number == 3:
            os.kill(victim["pid"], signal.SIGKILL)
    assert (text, chunk.baton["migrations"]) == (expected, 1)
    wait_until(lambda: complete(cluster, "a", max_tokens=2).baton["transport"] == "nixl", 120)
    assert [each["id"] for each in cluster.workers("decode")] != [victim["id"]]


def test_a_frozen_worker_costs_no_token_and_is_used_again_when_it_thaws(cluster):
    expected = complete(cluster, "a", max_tokens=30).choices[0].text
    (victim,) = cluster.workers("decode")
    chunks = []
    try:
        for chunk in complete(cluster, "a", max_tokens=30, stream=True):
            chunks.append(chunk)
            if len(chunks) == 3:
                os.kill(victim["pid"], signal.SIGSTOP)
        assert "".join(each.choices[0].text for each in chunks) == expected
        assert chunks[-1].baton["decode_worker"].startswith("prefill")
        described = cluster.get("/v1/cluster")
        assert [each["state"] for each in described["pools"]] == ["ready", "down"]
    finally:
        os.kill(victim["pid"], signal.SIGCONT)
    wait_until(lambda: complete(cluster, "a", max_tokens=2).baton["decode_worker"] == victim["id"])
    cluster.wait_until_idle()


def test_with_every_prefill_worker_dead_requests_still_succeed(cluster):
    expected = complete(cluster, "a", max_tokens=5).choices[0].text
    for worker in cluster.workers("prefill"):
        os.kill(worker["pid"], signal.SIGKILL)
    replies = [complete(cluster, "a", max_tokens=5) for _ in range(4)]
    assert {each.choices[0].text for each in replies} == {expected}
    assert replies[0].baton["prefill_worker"] is None
    assert cluster.get("/ready")["status"] == "ready"


def test_ctrl_c_leaves_no_process(cluster):
    processes = cluster.processes()
    assert cluster.stop(signal.SIGINT) == 0
    assert not [each for each in processes if psutil.pid_exists(each.pid)]
