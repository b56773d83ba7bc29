"""Real Open MPI spawns the stand-in's ranks from inside live Serve replicas: `make test-mpi`.

Each test runs as root, in namespaces of its own, under a host name as long as a pod's can be.
"""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import BATON, run_cluster
from tests.support.waiting import wait_until
from tests.support.word_model import ids_of
from tests.trtllm_standin import VARIANTS
from tests.trtllm_standin.model import greedy_reply

pytestmark = [
    pytest.mark.slow,
    pytest.mark.isolated,
    pytest.mark.skipif(find_spec("mpi4py") is None, reason="needs mpi4py: run make test-mpi"),
]
CHECKOUT = Path(__file__).parents[2]
HOST_NAME = "baton-production-x7k2p-prefill-worker-group-9fq4z"
RENAMED = ["unshare", "--uts", "sh", "-c", f'hostname {HOST_NAME} && exec "$@"', "sh", *BATON]
AS_ROOT = dict(
    re.findall(r"(\w+_RUN_AS_ROOT\w*)=(1)", (CHECKOUT / "deploy/Dockerfile").read_text())
)
PROMPT = " ".join(f"w{token}" for token in range(100, 200))
OPEN_MPI_4 = pytest.param(
    "4", marks=pytest.mark.skipif(not shutil.which("orted"), reason="needs Open MPI 4 on the PATH")
)
OPEN_MPI_5 = pytest.param(
    "5",
    marks=pytest.mark.skipif(
        not os.environ.get("OPEN_MPI_5"), reason="set OPEN_MPI_5 to the prefix of Open MPI 5"
    ),
)


def environment(major):
    folders = [VARIANTS["1.3"], CHECKOUT, Path(find_spec("mpi4py").origin).parents[1]]
    env = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PATH": os.environ["PATH"]}
    if major == "5":
        prefix = Path(os.environ["OPEN_MPI_5"])
        env["PATH"] = f"{prefix / 'bin'}{os.pathsep}{env['PATH']}"
        env["MPI4PY_LIBMPI"] = str(prefix / "lib" / "libmpi.so.40")
    assert f"v{major}." in subprocess.check_output(
        ["ompi_info", "--version"], env=os.environ | env, text=True
    )
    return env


def config_of(model, **pools):
    return {
        "model": str(model),
        "served_name": "words",
        "engine": "trtllm",
        "weights": "random",
        "router": {"split": "always"},
        "pools": {name: pool | {"gpus_per_worker": 0} for name, pool in pools.items()},
    }


def ranks():
    """The namespace has no processes but this test's."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            found += [process] if "mpi4py.futures.server" in process.cmdline() else []
    return found


@pytest.mark.parametrize("major", [OPEN_MPI_4, OPEN_MPI_5])
def test_ranks_spawn_in_a_replica_and_die_with_it(tmp_path, word_model, major):
    config = config_of(word_model, prefill={"tensor_parallel": 4}, decode={})
    env = environment(major) | AS_ROOT
    with run_cluster(tmp_path, config, env=env, command=RENAMED) as cluster:
        reply = cluster.client.completions.create(model="words", prompt=PROMPT, temperature=0)
        assert ids_of(reply.choices[0].text) == greedy_reply(ids_of(PROMPT), 16)
        assert reply.baton["transferred_tokens"] == 100
        before = ranks()
        assert len(before) == 5
        assert all(each.cpu_affinity() == psutil.Process().cpu_affinity() for each in before)

        os.kill(cluster.workers("prefill")[0]["pid"], signal.SIGKILL)
        wait_until(lambda: len(set(before) & set(ranks())) == 1)
    wait_until(lambda: not ranks())


@pytest.mark.parametrize(
    ("major", "setting", "message"),
    [
        pytest.param("4", {"OMPI_MCA_btl": "self"}, "1 MPI rank failed: .", marks=OPEN_MPI_4.marks),
        pytest.param("5", {}, "set PRTE_ALLOW_RUN_AS_ROOT=1", marks=OPEN_MPI_5.marks),
    ],
)
def test_a_failed_spawn_is_a_clear_error_within_a_minute(
    tmp_path, word_model, major, setting, message
):
    config, env = config_of(word_model, decode={}), environment(major) | setting
    with run_cluster(tmp_path, config, env=env, command=RENAMED, wait=False) as cluster:
        wait_until(lambda: cluster.processes("ray::") or cluster.process.poll() is not None)
        wait_until(lambda: "cannot start its ranks" in cluster.output, 60)
        assert cluster.process.wait(60) != 0
        assert re.search(message, cluster.output)
    doctor = subprocess.run(
        [*RENAMED, "doctor", "-c", tmp_path / "baton.yaml"],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert doctor.returncode != 0
    assert re.search(message, " ".join(doctor.stdout.split()))
