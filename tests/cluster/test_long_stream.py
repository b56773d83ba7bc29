"""One stream outlives its router, its worker, and HAProxy's default hard stop of 120 s."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.live_scaling import ids, run_redeployable, traffic
from tests.support.stack import Stack
from tests.support.waiting import wait_until
from tests.support.workers import worker_spec

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TOKENS, STEP_MS = 1800, 100
HARD_STOP_S = 120


@pytest.fixture
async def undisturbed(word_model):
    async with Stack(worker_spec(word_model, "decode", block_tokens=32)) as stack:
        return await stack.complete("a", TOKENS)


def test_a_stream_outlives_its_router_and_its_worker(tmp_path, word_model, undisturbed):
    config = {
        "model": str(word_model),
        "served_name": "tiny",
        "engine": "sim",
        "sim": {"step_ms": STEP_MS},
        "pools": {"decode": {}},
    }
    with run_redeployable(tmp_path, config) as cluster, ThreadPoolExecutor() as threads:
        request = {"model": "tiny", "prompt": "a", "max_tokens": TOKENS, "temperature": 0}
        (router,), (worker,) = ids(cluster, "routers"), ids(cluster, "workers")
        stream = cluster.client.completions.create(**request, stream=True)
        reading = threads.submit(list, stream)
        with traffic(cluster, gap_s=1):
            cluster.redeploy(config | {"router": {"min_replicas": 2}})
            reloaded_s = time.monotonic()
            wait_until(lambda: len(ids(cluster, "routers")) == 2)
            assert ids(cluster, "workers") == {worker}

            # Any change but of bounds has Serve replace every replica, here with one router.
            config["max_context_tokens"] = 4000
            cluster.redeploy(config | {"router": {"min_replicas": 1}}, wait_s=0)
            wait_until(lambda: worker not in ids(cluster, "workers"), 120)
            # Its own router is out of service, and lives on for this one stream.
            wait_until(lambda: len(ids(cluster, "routers") - {router}) == 1, 120)
            assert router in ids(cluster, "routers")
            assert not reading.done()

            chunks = reading.result()
            assert time.monotonic() - reloaded_s > HARD_STOP_S
            wait_until(lambda: router not in ids(cluster, "routers"))
    assert chunks[-1].choices[0].finish_reason == "length"
    assert chunks[-1].baton["migrations"] == 1
    assert "".join(chunk.choices[0].text for chunk in chunks) == undisturbed.choices[0].text
