"""A real `baton serve`, started as its user would start it."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
import yaml

from cluster.embedded.environment import free_ports
from tests.support.needs import require_marker
from tests.support.waiting import wait_until

BATON = [sys.executable, "-P", "-m", "cluster.cli"]
_START_DEADLINE_S = 280


def free_port():
    return free_ports(1)[0]


@contextmanager
def one_cluster_at_a_time():
    """Two starting together starve a small machine, also from different test runs."""
    require_marker("cluster")
    with Path(tempfile.gettempdir(), f"baton-tests-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Cluster:
    def __init__(self, process, host, port, log_path):
        self.process = process
        self.port = port
        self.url = f"http://{host}:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            default_headers={"X-Baton-Trace": "1"},
        )
        self._log_path = log_path

    @property
    def output(self):
        return self._log_path.read_text()

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return json.load(response)

    def workers(self, role=None):
        return [each for each in self.get("/v1/cluster")["workers"] if role in (None, each["role"])]

    def wait_until_idle(self):
        held = ("active_requests", "used_blocks", "leases")
        try:
            wait_until(lambda: not any(worker[key] for worker in self.workers() for key in held))
        except AssertionError:
            raise AssertionError(f"something is still held: {self.workers()}") from None

    def processes(self, part_of_name=""):
        found = []
        for each in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [each] if part_of_name in each.name() else []
        return found

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.output
            return "Baton is ready" in self.output

        wait_until(is_ready, _START_DEADLINE_S)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)


@contextmanager
def run_cluster(folder, config, *, env=None, command=BATON, flags=(), wait=True):
    """Runs `baton serve` in `folder`, on a free port, with `config` as its file."""
    (folder / "baton.yaml").write_text(yaml.safe_dump(config))
    log_path = folder / "baton.log"
    with one_cluster_at_a_time(), log_path.open("w") as log:
        port = free_port()
        process = subprocess.Popen(
            [*command, "serve", "-c", "baton.yaml", "--port", str(port), *flags],
            cwd=folder,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        cluster = Cluster(
            process, config.get("router", {}).get("host", "127.0.0.1"), port, log_path
        )
        try:
            if wait:
                cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.client.close()
            cluster.stop()


def plant_shadowing_modules(folder):
    """A user's own modules, with the names of ours."""
    (folder / "worker").mkdir()
    for name in ("router.py", "cluster.py", "protocol.py", "worker/__init__.py"):
        (folder / name).write_text(f"raise SystemExit('the user\\'s {name} was imported')\n")
    return folder
