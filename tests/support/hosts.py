"""Test hosts that run sshd, and an operator's machine that can log in to them.

Each has its own network, processes, name, home, /tmp and /dev/shm, and sees the rest of this
machine's files. One bridge joins them, inside the operator's namespace: there is no route out,
and nothing is added to this machine's own network. Every process on them ends with the test.
"""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import wait_until

# As each machine sees them.
HOME = "/tmp/home"
SSH_KEY = "~/.ssh/id_ed25519"

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ["--net", "--pid", "--mount", "--uts", "--ipc"]
_DEBIAN_PACKAGES = {
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "rsync": "rsync",
    "ip": "iproute2",
    "nsenter": "util-linux",
    "uptime": "procps",
    "curl": "curl",
    "openssl": "openssl",
}
_SSHD_CONFIG = f"""
HostKey {HOME}/.ssh/host_key
PidFile none
PasswordAuthentication no
StrictModes no
UsePAM no
"""


@dataclass(frozen=True)
class Machine:
    name: str
    address: str
    # Its /tmp, as the test sees it.
    tmp: Path
    # Of its first process, as the test sees it.
    pid: int

    @property
    def home(self):
        return self.tmp / "home"

    def run(self, script, *, env=None, timeout_s=60):
        """What the shell script prints. It starts at home, with none of the test's variables."""
        process = subprocess.run(
            ["nsenter", "-t", str(self.pid), *_NAMESPACES, "bash", "-ec", f"cd; {script}"],
            env={"HOME": HOME, "PATH": _PATH, "LANG": "C.UTF-8", "USER": "root"} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
        assert process.returncode == 0, f"{self.name}: {script}\n{process.stdout}"
        return process.stdout

    def commands(self):
        """The command line of each of its live processes."""
        rows = (line.split(None, 1) for line in self.run("ps -eo stat=,args=").splitlines())
        return [command for state, command in rows if not state.startswith("Z")]


@contextmanager
def run_hosts(folder, count):
    """Yields the operator's machine and the hosts. Root logs in to them with SSH_KEY."""
    _require_programs()
    names = ["operator", *(f"host{number}" for number in range(1, count + 1))]
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 10)}
    with ExitStack() as stack:
        operator, *hosts = [
            stack.enter_context(_run_machine(folder / name, name, addresses)) for name in names
        ]
        operator.run(
            f"ip link add switch type bridge; ip address add {operator.address}/24 dev switch; "
            f"ip link set switch up; ssh-keygen -q -t ed25519 -N '' -f {SSH_KEY}"
        )
        for host in hosts:
            _plug_in(host, operator)
            shutil.copy(operator.home / ".ssh/id_ed25519.pub", host.home / ".ssh/authorized_keys")
            (host.tmp / "sshd_config").write_text(_SSHD_CONFIG)
            host.run(
                "ssh-keygen -q -t ed25519 -N '' -f .ssh/host_key; mkdir /run/sshd; "
                "$(command -v sshd) -f /tmp/sshd_config -E /tmp/sshd.log"
            )
        yield operator, hosts


def _require_programs():
    if os.geteuid():
        pytest.fail("test hosts need root, to make namespaces and to run sshd")
    for program, package in _DEBIAN_PACKAGES.items():
        if not shutil.which(program, path=_PATH):
            pytest.fail(f"{program} is missing: apt-get install {package}")


@contextmanager
def _run_machine(tmp, name, addresses):
    (tmp / "home/.ssh").mkdir(parents=True)
    (tmp / "home/.bashrc").touch()
    users = [x for x in Path("/etc/passwd").read_text().splitlines() if not x.startswith("root:")]
    (tmp / "passwd").write_text("\n".join([f"root:*:0:0::{HOME}:/bin/bash", *users, ""]))
    known = {"localhost": "127.0.0.1"} | addresses
    (tmp / "hosts").write_text("".join(f"{ip} {each}\n" for each, ip in known.items()))
    steps = [
        ["hostname", name],
        ["ip", "link", "set", "lo", "up"],
        ["mount", "--bind", tmp / "passwd", "/etc/passwd"],
        ["mount", "--bind", tmp / "hosts", "/etc/hosts"],
        # UCX finds the network devices here.
        ["mount", "-t", "sysfs", "sysfs", "/sys"],
        ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"],
        ["mount", "-t", "tmpfs", "tmpfs", "/run"],
    ]
    # The machine's own /tmp would hide these.
    for kept in sorted({Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]}):
        if kept.is_relative_to("/tmp"):
            (inside := tmp / kept.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
            steps.append(["mount", "--bind", kept, inside])
    steps += [["mount", "--rbind", tmp, "/tmp"], ["touch", "/tmp/booted"]]
    # The shell collects orphans, and ends the machine when the test's end of the pipe closes.
    script = "; ".join(shlex.join(map(str, step)) for step in steps) + "; cat; exit"
    with subprocess.Popen(
        ["unshare", *_NAMESPACES, "--kill-child", "--mount-proc", "bash", "-ec", script],
        env={"PATH": _PATH},
        stdin=subprocess.PIPE,
    ) as process:
        wait_until(lambda: (tmp / "booted").exists() or process.poll() is not None)
        assert process.poll() is None, "the namespaces could not be made"
        (first,) = psutil.Process(process.pid).children()
        yield Machine(name, addresses[name], tmp, first.pid)


def _plug_in(host, operator):
    # Outside the operator's PID namespace, where the host's number means something.
    link = f"ip link add {host.name} type veth peer name eth0 netns {host.pid}"
    subprocess.run(
        ["nsenter", "-t", str(operator.pid), "--net", *link.split()],
        env={"PATH": _PATH},
        check=True,
    )
    operator.run(f"ip link set {host.name} master switch up")
    host.run(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
