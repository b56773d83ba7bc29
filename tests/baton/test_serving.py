"""`baton.serve` with real clusters: they serve, and they end however their caller does."""

import asyncio
import json
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

import baton
from tests.baton.test_config import EXAMPLES
from tests.support.cluster import one_cluster_at_a_time, plant_shadowing_modules
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The forked child holds a copy of every pipe, as one from `multiprocessing` would.
CALLER = """
import os, sys, time, baton
with baton.serve(sys.argv[1], engine="sim") as cluster:
    if not (forked := os.fork()):
        sys.stdin.read()
        os._exit(0)
    print(forked, flush=True)
    time.sleep(900)
"""


def running(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


@contextmanager
def start_caller(folder, model):
    command = [sys.executable, "-c", CALLER, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with one_cluster_at_a_time(), subprocess.Popen(command, cwd=folder, **pipes) as caller:
        try:
            yield caller
        finally:
            caller.kill()


@pytest.mark.model
def test_the_manuals_example_runs(capsys):
    with one_cluster_at_a_time():
        exec(EXAMPLES[0], {})
    assert "Paris" in capsys.readouterr().out


async def test_a_cluster_outlives_the_thread_that_started_it_and_ends_with_its_block(word_model):
    handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    before = set(psutil.Process().children(recursive=True))
    with one_cluster_at_a_time():
        config = {"model": word_model, "engine": "sim", "served_name": "words"}
        with await asyncio.to_thread(baton.serve, config) as cluster:
            await asyncio.get_running_loop().shutdown_default_executor()
            assert completion(cluster)["usage"]["completion_tokens"] == 3
            processes = set(psutil.Process().children(recursive=True)) - before
            assert [signal.getsignal(each) for each in signal.valid_signals()] == handlers
    assert cluster.model == "words"
    assert processes
    assert not running(processes)
    cluster.stop()


def completion(cluster):
    body = {"model": cluster.model, "prompt": "a", "max_tokens": 3, "ignore_eos": True}
    url = f"{cluster.url}/v1/completions"
    with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=60) as response:
        return json.load(response)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_no_process_outlives_the_caller(tmp_path, word_model, number):
    with start_caller(plant_shadowing_modules(tmp_path), word_model) as caller:
        forked_pid = int(caller.stdout.readline())
        descendants = psutil.Process(caller.pid).children(recursive=True)
        processes = [each for each in descendants if each.pid != forked_pid]
        assert "raylet" in [each.name() for each in running(processes)]
        caller.send_signal(number)
        assert caller.wait(60) == -number
        if number == signal.SIGKILL:
            wait_until(lambda: not running(processes))
        assert not running(processes)


def test_ctrl_c_during_the_start_leaves_no_process(tmp_path, word_model):
    with start_caller(tmp_path, word_model) as caller:
        processes = []

        def ray_has_started():
            processes[:] = psutil.Process(caller.pid).children(recursive=True)
            with suppress(psutil.NoSuchProcess):
                return "raylet" in [each.name() for each in processes]

        wait_until(ray_has_started, 280)
        caller.send_signal(signal.SIGINT)
        assert caller.wait(60) == -signal.SIGINT
        assert not running(processes)
