"""Prepares Open MPI for the library, which spawns a process for each GPU, even for one.

When that spawn fails, the library waits for its ranks for ever. So it is tried first, with empty
ranks, in a child process that can be ended.
"""

import hashlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec

SPAWN_TIMEOUT_S = 45.0
# Open MPI 5 cuts off a name in which the host name and the process id exceed 37 characters.
_LONGEST_HOST_NAME = 30
_DEFAULT_ENVIRONMENT = {
    # A worker's ranks are all on one node. UCX, or TCP on another interface, can fail to connect
    # them with their parent, and NVIDIA's settings for Open MPI 4 leave no other transport.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8",
    # Left to itself, MPI refuses more ranks than cores, and pins the first rank of every worker to
    # the same core. Open MPI 4 reads the first three of these, and 5 the others.
    "OMPI_MCA_rmaps_base_inherit": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# mpi4py spawns on a thread of its own, whose failure nothing reports.
_TRIAL = """
import os, sys, threading, traceback

def give_up(failure):
    print(*traceback.format_exception_only(failure.exc_value), file=sys.stderr, flush=True)
    os._exit(1)

threading.excepthook = give_up
from mpi4py.futures import MPIPoolExecutor

ranks = int(sys.argv[1])
with MPIPoolExecutor(max_workers=ranks, main=False) as pool:
    for started in [pool.submit(os.getpid) for _ in range(ranks)]:
        started.result()
"""
_AS_ROOT = "set PRTE_ALLOW_RUN_AS_ROOT=1 and PRTE_ALLOW_RUN_AS_ROOT_CONFIRM=1, or use another user"
_OUTPUT_CHARACTERS = 400


def mpi_environment() -> dict[str, str]:
    """This process's variables, over the defaults. MPI reads them when the library is imported."""
    defaults = dict(_DEFAULT_ENVIRONMENT)
    if len(name := socket.gethostname()) > _LONGEST_HOST_NAME:
        defaults["PMIX_HOSTNAME"] = f"baton-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return defaults | dict(os.environ)


def has_mpi() -> bool:
    """A build of the library for one GPU needs none."""
    return find_spec("mpi4py") is not None


def spawn_fault(ranks: int) -> str | None:
    """Why MPI cannot spawn that many ranks, or None if it can. Blocks for under a minute."""
    # A file, because MPI's daemon would keep a pipe open after the child has ended.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _TRIAL, str(ranks)],
            env=mpi_environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            if child.wait(SPAWN_TIMEOUT_S) == 0:
                return None
            outcome = "failed"
        except subprocess.TimeoutExpired:
            outcome = f"took more than {SPAWN_TIMEOUT_S:g} s"
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        log.seek(0)
        output = " ".join(word for word in log.read().split() if word.strip("-"))
    fault = f"spawning {ranks} MPI rank{'s' * (ranks > 1)} {outcome}"
    if "run as root" in output:
        return f"{fault}, because Open MPI refuses to run as root: {_AS_ROOT}"
    return f"{fault}: {output[:_OUTPUT_CHARACTERS]}" if output else fault
