"""The watchdog, on real processes, with its limits made short."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from protocol.watchdog import Limits, Silence
from tests.support.waiting import wait_until

_PROGRAM = """
import asyncio, ctypes, os, signal, subprocess, sys, threading, time
from protocol.watchdog import Limits, Watchdog

def spin(seconds):
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        pass

def hold_the_gil_on_another_thread():
    (thread := threading.Thread(target=sum, args=[range(200_000_000)])).start()
    thread.join()

async def main():
    watchdog = Watchdog("the subject", limits=Limits(0.1, frozen_s=0.6, busy_s={busy_s}))
    {loading}
    watchdog.start_heartbeats()
    {serving}

asyncio.run(main())
"""


@contextmanager
def watched(*, loading="pass", serving="pass", busy_s=60):
    program = _PROGRAM.format(loading=loading, serving=serving, busy_s=busy_s)
    command = [sys.executable, "-c", program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(**parts):
    """The watchdog shares the pipes, so this also waits for it to exit."""
    with watched(**parts) as process:
        _, errors = process.communicate(timeout=60)
    return process.returncode, errors


@pytest.mark.parametrize(
    "parts",
    [
        {"serving": "os.kill(os.getpid(), signal.SIGSTOP)"},
        {"loading": "os.kill(os.getpid(), signal.SIGSTOP)"},
        {"serving": "threading.Event().wait()"},
        {"serving": "ctypes.PyDLL(None).pause()"},
    ],
    ids=["stopped", "stopped_while_loading", "deadlocked", "deadlocked_with_the_gil"],
)
def test_a_frozen_process_is_killed(parts):
    status, errors = outcome(**parts)
    assert status == -signal.SIGKILL
    assert "killing the subject" in errors
    assert "frozen" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {"serving": "await asyncio.sleep(3)"},
        {"loading": "time.sleep(3)", "busy_s": 1},
        {"serving": "spin(3)"},
        {"serving": "hold_the_gil_on_another_thread()"},
    ],
    ids=["idle", "loading", "computing", "gil_held"],
)
def test_a_process_that_is_idle_or_busy_is_left_alone(parts):
    assert outcome(**parts) == (0, "")


def test_an_endless_loop_is_killed_at_the_longer_limit():
    status, errors = outcome(serving="spin(1000)", busy_s=1)
    assert status == -signal.SIGKILL
    assert "it is busy, but its event loop has not run" in errors


def test_the_children_of_a_frozen_process_are_killed_too():
    serving = "print(subprocess.Popen(['sleep', '100']).pid, flush=True); time.sleep(100)"
    with watched(serving=serving) as process:
        pid = int(process.stdout.readline())
        assert process.wait(60) == -signal.SIGKILL

    def is_alive():
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not is_alive())


def test_a_heartbeat_forgives_the_silence_before_it():
    silence = Silence(Limits())
    for _ in range(10):
        silence.note_heartbeat()
        assert [silence.note_miss("stopped") for _ in range(19)] == [None] * 19
    assert silence.note_miss("stopped") == "it has been frozen for 20 s"
