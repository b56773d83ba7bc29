"""What clients see of a live cluster with default settings: idle connections, and its stop."""

import json
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPConnection

import openai
import psutil
import pytest

from tests.support.cluster import run_cluster
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STEP_MS = 100
CLOSED_WITHIN_S = 60
SHUTDOWN_TIMEOUT_S = 25


@pytest.fixture(scope="module")
def config(word_model):
    sim = {"step_ms": STEP_MS}
    return {"model": str(word_model), "served_name": "tiny", "engine": "sim", "sim": sim}


def complete(cluster, lasting_s, **options):
    return cluster.client.completions.create(
        model="tiny",
        prompt="a",
        max_tokens=lasting_s * 1000 // STEP_MS,
        extra_body={"ignore_eos": True},
        **options,
    )


def get_status(connection, path):
    connection.request("GET", path)
    with connection.getresponse() as response:
        json.load(response)
        return response.status


def wait_until_not_ready(cluster):
    connection = HTTPConnection("127.0.0.1", cluster.port)
    wait_until(lambda: get_status(connection, "/ready") == 503)
    connection.close()


def is_closed(connection):
    """HAProxy may send a 408 first."""
    with suppress(ConnectionError):
        while select.select([connection], [], [], 0)[0]:
            if not connection.recv(4096):
                return True
        return False
    return True


def assert_stopped(cluster, processes, within_s):
    assert cluster.process.wait(within_s) == 0
    assert not [each for each in processes if psutil.pid_exists(each.pid)]
    assert "Traceback" not in cluster.output


@pytest.fixture(scope="class")
def cluster(tmp_path_factory, config):
    with run_cluster(tmp_path_factory.mktemp("stopping"), config) as cluster:
        yield cluster


class TestOneCluster:
    """In order: the last one stops it."""

    def test_idle_and_trickling_connections_are_closed_and_a_long_request_is_not(self, cluster):
        with ExitStack() as stack, ThreadPoolExecutor() as threads:

            def connect(*, is_used):
                connection = HTTPConnection("127.0.0.1", cluster.port)
                stack.callback(connection.close)
                connection.connect()
                assert not is_used or get_status(connection, "/health") == 200
                return connection.sock

            # No byte moves on its connection until it ends.
            unstreamed = threads.submit(complete, cluster, CLOSED_WITHIN_S + 2)
            deadline_s = time.monotonic() + CLOSED_WITHIN_S
            idle = [connect(is_used=each) for each in (False, True) * 20]
            trickling = [connect(is_used=each) for each in (False, True) * 20]
            for each in trickling:
                each.sendall(b"POST /v1/completions HTTP/1.1\r\nx-slow: ")
            assert not any(map(is_closed, idle + trickling))
            while still_open := [each for each in idle + trickling if not is_closed(each)]:
                assert time.monotonic() < deadline_s, f"{len(still_open)} are still open"
                for each in set(still_open).intersection(trickling):
                    with suppress(ConnectionError):
                        each.send(b"a", socket.MSG_NOSIGNAL)
                time.sleep(1)
            assert unstreamed.result().choices[0].finish_reason == "length"

    def test_sigterm_lets_requests_finish_and_ends_the_rest_with_an_error(self, cluster):
        processes = cluster.processes()
        with ThreadPoolExecutor(4) as threads:
            short = threads.submit(list, complete(cluster, 8, stream=True))
            long = threads.submit(list, complete(cluster, 200, stream=True))
            short_whole = threads.submit(complete, cluster, 8)
            long_whole = threads.submit(complete, cluster, 200)
            wait_until(lambda: cluster.workers("decode")[0]["active_requests"] == 4)
            cluster.process.send_signal(signal.SIGTERM)
            signalled_s = time.monotonic()
            wait_until_not_ready(cluster)
            assert not short.done()
            with pytest.raises(openai.APIStatusError) as refusal:
                complete(cluster, 1)
            assert (refusal.value.status_code, refusal.value.code) == (503, "shutting_down")
            assert refusal.value.response.headers["retry-after"] == "1"

            assert short.result()[-1].choices[0].finish_reason == "length"
            assert short_whole.result().choices[0].finish_reason == "length"
            assert long.exception().code == long_whole.exception().code == "shutting_down"
            assert time.monotonic() - signalled_s >= SHUTDOWN_TIMEOUT_S
        assert_stopped(cluster, processes, within_s=10)


def test_a_hang_up_drains_and_ctrl_c_then_stops_at_once(tmp_path, config):
    with run_cluster(tmp_path, config) as cluster, complete(cluster, 200, stream=True):
        processes = cluster.processes()
        cluster.process.send_signal(signal.SIGHUP)
        wait_until_not_ready(cluster)
        cluster.process.send_signal(signal.SIGHUP)
        assert not psutil.wait_procs([psutil.Process(cluster.process.pid)], timeout=2)[0]
        cluster.process.send_signal(signal.SIGINT)
        assert_stopped(cluster, processes, within_s=10)


def test_sigterm_to_every_process_as_from_systemd_stops_it_and_names_the_remedy(tmp_path, config):
    with run_cluster(tmp_path, config) as cluster:
        processes = cluster.processes()
        cluster.process.terminate()
        for each in processes:
            with suppress(psutil.NoSuchProcess):
                each.terminate()
        assert_stopped(cluster, processes, within_s=10)
        assert "KillMode=mixed" in cluster.output
