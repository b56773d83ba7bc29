"""A split cluster of the 8B shape on one GPU gets a killed worker's memory back."""

import pytest

from benchmarks.h100 import replacement
from cluster.hardware import local_gpus

GPUS = local_gpus()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(
    len(GPUS) != 1 or GPUS[0].free_bytes < 60 << 30,
    reason="needs one visible GPU, with 60 GiB free",
)
def test_a_killed_workers_memory_goes_to_its_replacement():
    figures = replacement.measure()["replacement"]
    print(figures)
    assert [kill["killed"] for kill in figures["kills"]] == ["prefill"] * 3 + ["decode"]
    for kill in figures["kills"]:
        assert kill["freed_s"] < 5
        assert kill["used_mib_after"] < 0.55 * kill["used_mib_before"]
        assert kill["pool_blocks_after"] == kill["pool_blocks_before"]
        # A mapping that is not kept, or a fall back to TCP, takes 20 ms or more.
        assert kill["hand_off_ms"] < 5
