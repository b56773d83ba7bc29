"""Kills and freezes each process of a live cluster, which has default settings and two routers.

Run it with `-s` to see the times that docs/reliability.md gives.
"""

import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from urllib.request import urlopen

import psutil
import pytest

from cluster.tools.status.source import Source
from protocol.errors import SetupError
from tests.support.cluster import run_cluster
from tests.support.live_scaling import ids, traffic
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HAPROXY_BACK_S = 10
FROZEN_CLOSED_S = 30


@pytest.fixture(scope="module")
def running(tmp_path_factory, word_model):
    config = {
        "model": str(word_model),
        "served_name": "tiny",
        "engine": "sim",
        # So that a reply can last for longer than a test.
        "sim": {"step_ms": 50},
        "router": {"min_replicas": 2},
    }
    with run_cluster(tmp_path_factory.mktemp("faults"), config) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    # HAProxy takes idle routers in turn, and each must have met the last test's replacements.
    wait_until(lambda: all(is_whole(running) for _ in range(4)), 120)
    return running


def is_whole(cluster):
    with suppress(OSError, HTTPException):
        status = cluster.get("/v1/cluster")
        members = status["routers"] + status["workers"]
        return len(members) == 4 and all(is_alive(each["pid"]) for each in members)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def replicas(cluster):
    return ids(cluster, "workers") | ids(cluster, "routers")


def process(cluster, part_of_name):
    """HAProxy has two processes for a moment after each change of routers."""
    alive = []

    def is_alone():
        alive[:] = [each for each in cluster.processes(part_of_name) if is_alive(each.pid)]
        return len(alive) == 1

    wait_until(is_alone)
    return alive[0]


def seconds_until(condition, since_s):
    wait_until(condition, 120)
    return time.monotonic() - since_s


def post(cluster, **body):
    connection = HTTPConnection("127.0.0.1", cluster.port, timeout=60)
    body = json.dumps({"model": "tiny", "prompt": "a", "ignore_eos": True} | body)
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    return connection


@contextmanager
def streams(cluster, count):
    """Gives a list that gains the time at which each stream breaks."""
    broken_at_s, done = [], threading.Event()

    def read(connection, response):
        with closing(connection), suppress(OSError, HTTPException):
            while not done.is_set() and response.readline():
                pass
        if not done.is_set():
            broken_at_s.append(time.monotonic())

    with ThreadPoolExecutor(count) as readers:
        try:
            for _ in range(count):
                connection = post(cluster, stream=True, max_tokens=2000)
                response = connection.getresponse()
                assert response.status == 200, response.read()
                readers.submit(read, connection, response)
            yield broken_at_s
        finally:
            done.set()


def open_requests(router):
    with urlopen(f"http://{router['metrics_address']}/metrics", timeout=10) as response:
        found = re.search(rb"(?m)^baton_tenant_active_requests\S* (\S+)", response.read())
    return float(found[1])


def answers_until_served(cluster):
    """What a client sees that tries again at once: each status, or None for no answer."""
    answers = []
    deadline_s = time.monotonic() + 120
    while 200 not in answers:
        assert time.monotonic() < deadline_s, set(answers)
        try:
            with closing(post(cluster, max_tokens=1)) as connection:
                response = connection.getresponse()
                body = response.read()
        except (OSError, HTTPException):
            answers.append(None)
        else:
            answers.append(response.status)
            if response.status == 503:
                assert json.loads(body)["error"]["code"] == "not_ready"
                assert response.headers["retry-after"]
        time.sleep(0.01)
    return set(answers)


@pytest.mark.parametrize(
    ("name", "number"),
    [("haproxy", signal.SIGKILL), ("haproxy", signal.SIGSTOP), ("HAProxyMan", signal.SIGKILL)],
    ids=["killed", "frozen", "manager_killed"],
)
def test_haproxy_is_soon_back_and_never_answers_404(cluster, name, number):
    before, haproxy, victim = replicas(cluster), process(cluster, "haproxy"), process(cluster, name)
    # The manager takes charge of a new HAProxy a moment after that has begun to serve.
    time.sleep(3)
    victim.send_signal(number)
    began_s = time.monotonic()
    wait_until(lambda: not is_alive(haproxy.pid))
    answers = answers_until_served(cluster)
    back_s = time.monotonic() - began_s
    print(f"{name} {number.name}: served again after {back_s:.1f} s, with answers {answers}")
    assert answers <= {None, 503, 200}
    assert back_s < HAPROXY_BACK_S
    assert replicas(cluster) == before


def assert_the_controller_works_and_kept(cluster, before):
    """Only a controller that has taken stock of its replicas replaces a router."""
    victim, _ = cluster.get("/v1/cluster")["routers"]
    psutil.Process(victim["pid"]).kill()
    began_s = time.monotonic()
    wait_until(lambda: not is_alive(victim["pid"]))
    print(
        f"router SIGKILL: replaced after {seconds_until(lambda: is_whole(cluster), began_s):.1f} s"
    )
    assert before - replicas(cluster) == {victim["id"]}
    assert {each["state"] for each in cluster.workers()} == {"ready"}


def test_a_crash_of_the_controller_restarts_no_replica(cluster):
    before, controller = replicas(cluster), process(cluster, "ServeContr")
    with streams(cluster, 2) as broken_at_s, traffic(cluster):
        controller.kill()
        back_s = seconds_until(
            lambda: process(cluster, "ServeContr") != controller, time.monotonic()
        )
        # Requests go on while the new controller calls each replica.
        time.sleep(5)
    print(f"controller SIGKILL: running again after {back_s:.1f} s")
    assert broken_at_s == []
    assert_the_controller_works_and_kept(cluster, before)


def test_a_frozen_router_is_killed_and_its_streams_are_closed(cluster):
    frozen, other = cluster.get("/v1/cluster")["routers"]

    def is_shown_as_missing():
        with suppress(SetupError):  # HAProxy gave the question to the frozen router
            status = Source(cluster.url, "").read()
            listed = [each["id"] for each in status["routers"]]
            return status["router_pool"]["state"] == "degraded" and listed == [other["id"]]

    def has_two_streams_on_each():
        return [open_requests(frozen), open_requests(other)] == [2, 2]

    def is_balanced():
        wait_until(lambda: not open_requests(frozen) + open_requests(other))
        with streams(cluster, 4):
            return has_two_streams_on_each()

    # HAProxy gives each new connection to the router that has fewest, once it knows of both.
    wait_until(is_balanced)
    wait_until(lambda: not open_requests(frozen) + open_requests(other))
    with streams(cluster, 4) as broken_at_s:
        assert has_two_streams_on_each()
        psutil.Process(frozen["pid"]).suspend()
        began_s = time.monotonic()
        shown_s = seconds_until(is_shown_as_missing, began_s)
        wait_until(lambda: not is_alive(frozen["pid"]))
        wait_until(lambda: len(broken_at_s) == 2)
        replaced_s = seconds_until(lambda: is_whole(cluster), began_s)
    closed_s = max(broken_at_s) - began_s
    print(
        f"router SIGSTOP: shown {shown_s:.1f}, closed {closed_s:.1f}, replaced {replaced_s:.1f} s"
    )
    assert len(broken_at_s) == 2
    assert closed_s < FROZEN_CLOSED_S
    assert other["id"] in ids(cluster, "routers")
    assert f"killing a router (pid {frozen['pid']}), because it has been frozen" in cluster.output


def test_a_frozen_worker_is_killed_and_its_streams_go_on(cluster):
    (frozen,) = cluster.workers("decode")
    with streams(cluster, 2) as broken_at_s:
        psutil.Process(frozen["pid"]).suspend()
        began_s = time.monotonic()
        killed_s = seconds_until(lambda: not is_alive(frozen["pid"]), began_s)
        replaced_s = seconds_until(lambda: is_whole(cluster), began_s)
    print(f"worker SIGSTOP: killed after {killed_s:.1f} s, replaced after {replaced_s:.1f} s")
    assert broken_at_s == []
    assert killed_s < FROZEN_CLOSED_S


def test_a_frozen_controller_and_a_frozen_haproxy_manager_are_replaced(cluster):
    before = replicas(cluster)
    frozen = [process(cluster, "ServeContr"), process(cluster, "HAProxyMan")]
    haproxy = process(cluster, "haproxy")
    for each in frozen:
        each.suspend()
    began_s = time.monotonic()
    assert answers_until_served(cluster) == {200}
    killed_s = seconds_until(lambda: not any(is_alive(e.pid) for e in [*frozen, haproxy]), began_s)
    assert answers_until_served(cluster) <= {None, 503, 200}
    back_s = time.monotonic() - began_s
    print(f"controller and manager SIGSTOP: killed after {killed_s:.1f} s, back {back_s:.1f} s")
    assert_the_controller_works_and_kept(cluster, before)
