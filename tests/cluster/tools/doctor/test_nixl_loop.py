from ctypes.util import find_library

import pytest

from cluster.hardware import Gpu, local_gpus
from cluster.tools.doctor import nixl_loop
from cluster.tools.doctor.nixl_loop import check_nixl_loops
from kvtransfer.settings import TransferSettings

GIB = 1 << 30
GPUS = local_gpus()
REQUIRED = TransferSettings(transport="nixl")
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")


@pytest.mark.heavy
def test_the_nixl_loop_reports_a_speed():
    pytest.importorskip("nixl")
    (finding,) = check_nixl_loops(REQUIRED, [], used=True)
    assert "GB/s between two processes" in finding.detail


@pytest.mark.parametrize(
    ("body", "cause"),
    [("raise ImportError('no UCX')", "no UCX"), ("__import__('os')._exit(9)", "9")],
)
def test_a_broken_nixl_is_reported_with_its_cause(tmp_path, monkeypatch, body, cause):
    (tmp_path / "nixl.py").write_text(body)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (finding,) = check_nixl_loops(REQUIRED, [], used=True)
    assert finding.level == "fail"
    assert finding.detail.endswith(cause)


@pytest.mark.slow
@pytest.mark.skipif(find_library("fabric") is not None, reason="libfabric is installed")
def test_a_missing_backend_fails():
    (finding,) = check_nixl_loops(TransferSettings(backend="LIBFABRIC"), [], used=True)
    assert finding.level == "fail"
    assert "could not start its LIBFABRIC backend" in finding.detail


@pytest.mark.parametrize(("gb_per_s", "level"), [(0.5, "warn"), (20, "ok")])
def test_the_two_emptiest_gpus_are_timed_and_a_low_speed_is_warned_of(monkeypatch, gb_per_s, level):
    visible = []

    def measure(_place, _backend, variables):
        visible[:] = [each.get("CUDA_VISIBLE_DEVICES") for each in variables]
        return gb_per_s

    monkeypatch.setattr(nixl_loop, "_measure_gb_per_s", measure)
    gpus = [Gpu(index, "H100", 80 * GIB, free * GIB) for index, free in enumerate([1, 80, 70])]
    _, finding = check_nixl_loops(REQUIRED, gpus, used=True)
    assert visible == ["1", "2"]
    assert "from GPU 1 to GPU 2" in finding.detail
    assert (finding.level, "TCP" in finding.detail) == (level, level == "warn")


@pytest.mark.slow
@pytest.mark.skipif(bool(GPUS), reason="needs a machine without a GPU")
def test_a_gpu_that_torch_cannot_use_is_reported():
    _, finding = check_nixl_loops(REQUIRED, [Gpu(0, "H100", 80 * GIB, 80 * GIB)], used=True)
    assert finding.level == "warn"
    assert finding.detail.endswith("finds no GPU")


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize(("transports", "level"), [(None, "ok"), ("tcp,cuda_copy", "warn")])
def test_a_real_gpu_copy_over_tcp_is_told_from_a_direct_one(monkeypatch, transports, level):
    if transports:
        monkeypatch.setenv("UCX_TLS", transports)
    _, finding = check_nixl_loops(REQUIRED, GPUS[:1], used=True)
    print(finding)
    assert (finding.level, "TCP" in finding.detail) == (level, level == "warn")
