"""Runs a test marked `isolated` again in namespaces of its own.

There, nothing can reach another host, and every process ends when the test does.
"""

import os
import subprocess
import sys

import pytest

_INSIDE = "BATON_TEST_ISOLATED"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
# The shell stays as the namespace's first process, to collect orphans.
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
# Goes before a command.
ISOLATE = [*_UNSHARE, *_WITH_LOOPBACK]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("isolated") or _INSIDE in os.environ:
        return None
    if subprocess.run(["env", *ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, iproute2 and the right to make namespaces")
    run = subprocess.run(
        [*ISOLATE, sys.executable, "-m", "pytest", "-m", "", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=os.environ | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert run.returncode == 0, run.stdout
    return True
