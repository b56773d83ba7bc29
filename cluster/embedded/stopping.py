"""How an embedded cluster drains. The launcher asks the driver, and the driver asks the routers."""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from cluster.console import say
from protocol.registry import Registry

# The driver makes this file once there may be routers to drain.
DEPLOYED_FILE = "deployed"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A wrapper such as `timeout` signals its child and then its group, which is one request to stop.
_REPEAT_S = 0.05
# Added to the routers' timeout, for them to learn of the shutdown and to send their last errors.
_MARGIN_S = 3
_POLL_S = 0.1
# The time that HAProxy gets to pass on the routers' last bytes.
_FLUSH_S = 0.3


def interrupt_on_signals(*, hang_up: bool = True) -> None:
    """The next signal raises KeyboardInterrupt. Later ones cannot interrupt the clean-up."""
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    # Under nohup the hang-up is ignored, and must stay so.
    if hang_up and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _interrupt)


def ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(_number: int, _frame: FrameType | None) -> None:
    ignore_signals()
    raise KeyboardInterrupt


def say_if_heard(message: str) -> None:
    """Prints `message` if it can. The terminal may have closed, or the pipe's reader exited."""
    with suppress(OSError):
        say(message)


def drain_cluster(driver: subprocess.Popen[bytes], folder: Path, timeout_s: float) -> None:
    """Runs in the launcher until the driver exits or times out. A second signal raises."""
    if not (folder / DEPLOYED_FILE).exists():
        return
    time.sleep(_REPEAT_S)
    # A terminal that closes can hang up twice, which is not a request to stop at once.
    interrupt_on_signals(hang_up=False)
    say_if_heard(
        f"Stopping. Open requests have up to {timeout_s:g} s to finish; "
        "Ctrl-C or SIGTERM now stops at once."
    )
    assert driver.stdin is not None
    with suppress(BrokenPipeError):
        driver.stdin.write(b"\n")
    with suppress(subprocess.TimeoutExpired):
        if driver.wait(timeout_s + _MARGIN_S) == -signal.SIGTERM:
            say_if_heard(
                "Ray's processes got SIGTERM too, so open requests could not finish. "
                "Signal `baton serve` alone: under systemd, set KillMode=mixed."
            )


def drain_routers(registry: Registry, timeout_s: float) -> None:
    """Runs in the driver until every router has drained and deregistered, or has died."""
    while True:
        with suppress(ConnectionError):
            registry.pin("shutdown", str(timeout_s).encode())
            if not registry.entries("routers"):
                break
        time.sleep(_POLL_S)
    time.sleep(_FLUSH_S)
