"""Scaling, redeploying and a restart of Serve's controller, on Ray with `sim` workers."""

import os
import shutil
import signal
import time
from contextlib import suppress

import pytest

from tests.support.live_scaling import ids, pool, run_redeployable, traffic
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

DECISION_S = 10


@pytest.fixture(scope="module")
def config(word_model):
    return {
        "model": str(word_model),
        "served_name": "tiny",
        "engine": "sim",
        "sim": {"step_ms": 20, "prefill_tokens_per_s": 2000},
        # Long enough for a worker to start on a busy machine.
        "router": {"max_wait_s": 100},
        "autoscaling": {"downscale_delay_s": 5},
        "pools": {
            "prefill": {"max_replicas": 2},
            "decode": {"max_replicas": 2, "max_sequences": 16},
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, config):
    with run_redeployable(tmp_path_factory.mktemp("scaling"), config) as cluster:
        yield cluster


def resized(config, **pools):
    return config | {"pools": {n: p | pools.get(n, {}) for n, p in config["pools"].items()}}


def decisions(cluster):
    return cluster.get("/v1/cluster")["decisions"]


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("prefill", {"prompt_tokens": 1500, "max_tokens": 2, "gap_s": 0.5}),
        ("decode", {"prompt_tokens": 16, "max_tokens": 200, "gap_s": 0.18}),
    ],
)
def test_the_pool_that_is_short_grows_and_shrinks_again(cluster, name, load):
    earlier, began_s = len(decisions(cluster)), time.time()
    with traffic(cluster, **load):
        wait_until(lambda: pool(cluster, name)["ready_workers"] == 2, 120)
        time.sleep(3)
    # Requests keep coming while the worker drains.
    with traffic(cluster, gap_s=0.5):
        wait_until(lambda: len(cluster.workers()) == 2, 120)
    up, down = decisions(cluster)[earlier:]
    print(f"decided after {up['unix_time_s'] - began_s:.1f} s:", up, down)
    assert [(each["pool"], each["to_replicas"]) for each in (up, down)] == [(name, 2), (name, 1)]
    assert up["unix_time_s"] - began_s < DECISION_S
    assert f"scaling {name} from 1 to 2: {up['reason']}" in cluster.output


def test_requests_are_served_while_the_controller_restarts(cluster):
    # A new controller that finds a replica too many stops any one of them.
    wait_until(lambda: len(cluster.processes("ServeRep")) == 3)
    before = ids(cluster, "workers"), ids(cluster, "routers"), decisions(cluster)
    (controller,) = cluster.processes("ServeContr")
    with traffic(cluster) as replies:
        controller.send_signal(signal.SIGSTOP)
        wait_until(lambda: len(replies) > 10)
        controller.kill()
        # Only a policy that runs again can see this load.
        with traffic(cluster, prompt_tokens=1500, max_tokens=2, gap_s=0.5):
            wait_until(lambda: pool(cluster, "prefill")["wanted_replicas"] == 2, 120)
        wait_until(lambda: pool(cluster, "prefill")["wanted_replicas"] == 1, 120)
        wait_until(lambda: len(cluster.workers()) == 2, 120)
    assert before[0] & ids(cluster, "workers") >= {each for each in before[0] if "decode" in each}
    assert ids(cluster, "routers") == before[1]
    assert decisions(cluster)[: len(before[2])] == before[2]


@pytest.mark.parametrize(("deployment", "kind"), [("decode", "workers"), ("router", "routers")])
def test_a_stopped_replica_that_serve_still_counts_is_replaced(cluster, deployment, kind):
    known = ids(cluster, kind)
    cluster.stop_unrecorded(deployment)

    def is_replaced():
        with suppress(OSError):  # there is no router to ask
            return len(now := ids(cluster, kind)) == len(known) and now != known

    wait_until(is_replaced, 120)
    with traffic(cluster) as replies:
        wait_until(lambda: replies)


def test_new_bounds_restart_no_replica(cluster, config):
    workers, routers = ids(cluster, "workers"), ids(cluster, "routers")
    config = resized(config, decode={"min_replicas": 2, "max_replicas": 3})
    with traffic(cluster):
        output = cluster.redeploy(config | {"autoscaling": {"downscale_delay_s": 6}})
        wait_until(lambda: pool(cluster, "decode")["ready_workers"] == 2)
    assert "pending" not in output
    assert ids(cluster, "workers") > workers
    assert ids(cluster, "routers") == routers
    assert pool(cluster, "decode")["max_replicas"] == 3


def test_a_new_model_rolls_out_with_no_failed_request(cluster, config, word_model, tmp_path):
    """The one prefill worker's successor starts first; the two decode workers go in turn."""
    old = ids(cluster, "workers") | ids(cluster, "routers")
    config = resized(config, decode={"min_replicas": 2})
    # This pool's node never comes.
    config["pools"]["far"] = {"role": "decode", "labels": {"site": "moon"}}
    config["model"] = str(shutil.copytree(word_model, tmp_path / "next"))
    with traffic(cluster, max_tokens=50):
        output = cluster.redeploy(config, wait_s=0)
        wait_until(lambda: not old & (ids(cluster, "workers") | ids(cluster, "routers")), 200)
        wait_until(lambda: len(cluster.workers()) == 3)
        wait_until(lambda: pool(cluster, "far")["problem"])
    assert "far (" in output.partition("Still pending")[2]
    print(output, pool(cluster, "far"))
    assert pool(cluster, "far")["state"] == "down"
    assert "moon" in pool(cluster, "far")["problem"]


def test_a_new_worker_is_found_while_another_is_frozen(cluster):
    frozen, killed = cluster.workers("decode")
    known = ids(cluster, "workers")
    os.kill(frozen["pid"], signal.SIGSTOP)
    try:
        os.kill(killed["pid"], signal.SIGKILL)
        wait_until(lambda: ids(cluster, "workers") - known, 120)
    finally:
        with suppress(ProcessLookupError):  # its watchdog has killed it
            os.kill(frozen["pid"], signal.SIGCONT)
