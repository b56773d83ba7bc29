"""What needs no MPI. `tests/cluster/test_trtllm_mpi.py` has the tests with the real thing."""

import socket

import pytest

from worker.engines.trtllm import mpi


@pytest.mark.heavy
def test_a_spawn_that_hangs_is_given_up_with_its_output(tmp_path, monkeypatch):
    (tmp_path / "mpi4py.py").write_text("import time; print('waiting', flush=True); time.sleep(99)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(mpi, "SPAWN_TIMEOUT_S", 2)
    assert mpi.spawn_fault(2) == "spawning 2 MPI ranks took more than 2 s: waiting"


def test_the_operators_variables_win_and_a_short_host_name_is_kept(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-1")
    monkeypatch.delenv("PMIX_HOSTNAME", raising=False)
    monkeypatch.setenv("OMPI_MCA_pml", "ucx")
    assert mpi.mpi_environment()["OMPI_MCA_pml"] == "ucx"
    assert "PMIX_HOSTNAME" not in mpi.mpi_environment()
