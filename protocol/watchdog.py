"""Kills a process whose event loop has frozen, so that Ray replaces it.

Ray Serve stops an unhealthy replica gracefully, which a frozen one never finishes: it would keep
its clients' connections and its GPU memory for as long as a healthy replica may drain. A thread
would freeze with its process, so the watchdog is a child process. The event loop sends it
heartbeats through a pipe.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import Literal

import msgspec
import psutil

from protocol.logs import log, log_to_stderr
from protocol.telemetry import TelemetrySettings

Activity = Literal["stopped", "asleep", "busy"]

_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
# A thread in either state is held up by the machine, and not by its own process.
_WORKING = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
# Ray's own threads use a few percent of a core in a process that does nothing.
_BUSY_CORES = 0.2


class Limits(msgspec.Struct, frozen=True):
    check_interval_s: float = 1
    # Without a heartbeat, while the process is stopped or all its threads sleep.
    frozen_s: float = 20
    # Without a heartbeat, whatever the process does. Serve has given up on it after 90 s.
    busy_s: float = 120


class _Assignment(msgspec.Struct, frozen=True):
    name: str
    pid: int
    telemetry: TelemetrySettings
    limits: Limits


class Watchdog:
    """Watches this process until it exits. `name` is what the log calls the process."""

    def __init__(
        self, name: str, telemetry: TelemetrySettings | None = None, limits: Limits | None = None
    ) -> None:
        self._limits = limits or Limits()
        assignment = _Assignment(name, os.getpid(), telemetry or TelemetrySettings(), self._limits)
        # Bare descriptors, so that the pipe stays open if this object is collected.
        reader, self._writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(self._writer, False)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, msgspec.json.encode(assignment)],
            stdin=reader,
            # Ray adds to a worker's import path after it has started.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        os.close(reader)

    def start_heartbeats(self) -> None:
        """Call it on the event loop, once the process has started up.

        Until then the loop may block for any time, and the process is killed only if it is stopped.
        """
        try:
            os.write(self._writer, b".")
        except BlockingIOError:
            pass  # The watchdog has a pipe full of heartbeats still to read.
        except BrokenPipeError:
            log.warning("the watchdog has exited, so this process will not be killed if it freezes")
            return
        interval_s = self._limits.check_interval_s / 2
        asyncio.get_running_loop().call_later(interval_s, self.start_heartbeats)


class Silence:
    """Decides when a process has been silent for too long.

    It counts checks and reads no clock, so a pause of the whole machine counts as one check.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._has_started = False
        self._silent_s = self._frozen_s = 0.0

    def note_heartbeat(self) -> None:
        self._has_started = True
        self._silent_s = self._frozen_s = 0

    def note_miss(self, activity: Activity) -> str | None:
        """Returns the reason to kill the process, if there is one by now."""
        if not self._has_started and activity != "stopped":
            self._silent_s = self._frozen_s = 0
            return None
        self._silent_s += self._limits.check_interval_s
        if activity != "busy":
            self._frozen_s += self._limits.check_interval_s
        if self._frozen_s >= self._limits.frozen_s:
            return f"it has been frozen for {self._frozen_s:.0f} s"
        if self._silent_s >= self._limits.busy_s:
            return f"it is busy, but its event loop has not run for {self._silent_s:.0f} s"
        return None


def _observe(process: psutil.Process, duration_s: float) -> Activity:
    process.cpu_percent()
    working_before = _working_threads(process)
    time.sleep(duration_s)
    if process.status() in _STOPPED:
        return "stopped"
    # On a loaded machine a busy thread gets little CPU time, but it is always waiting for more.
    if working_before & _working_threads(process) or process.cpu_percent() >= 100 * _BUSY_CORES:
        return "busy"
    return "asleep"


def _working_threads(process: psutil.Process) -> set[int]:
    working = set()
    for thread in process.threads():
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(thread.id).status() in _WORKING:
                working.add(thread.id)
    return working


def _has_heartbeat() -> bool:
    try:
        return bool(os.read(sys.stdin.fileno(), 1 << 16))
    except BlockingIOError:
        return False


def _kill_with_children(process: psutil.Process) -> None:
    """An engine's own processes hold GPU memory too."""
    children = [each for each in process.children(recursive=True) if each.pid != os.getpid()]
    # The parent goes last, because Ray may end this process as soon as the parent has died.
    for each in [*children, process]:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def _watch(assignment: _Assignment) -> None:
    log_to_stderr(assignment.telemetry)
    process, silence = psutil.Process(assignment.pid), Silence(assignment.limits)
    interval_s = assignment.limits.check_interval_s
    while os.getppid() == assignment.pid:
        if _has_heartbeat():
            silence.note_heartbeat()
            time.sleep(interval_s)
        elif reason := silence.note_miss(_observe(process, interval_s)):
            log.error("killing %s (pid %d), because %s", assignment.name, assignment.pid, reason)
            _kill_with_children(process)
            return


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess, KeyboardInterrupt):
        _watch(msgspec.json.decode(sys.argv[1], type=_Assignment))
