import subprocess
import sys
from ctypes.util import find_library

import pytest

OPEN_AND_EXIT = """
import asyncio, types, numpy
from kvtransfer.nixl_transport import NixlTransport

pool = numpy.zeros(4096, numpy.uint8)
memory = types.SimpleNamespace(
    address=pool.ctypes.data, block_bytes=1024, total_blocks=4, gpu_index=None
)
asyncio.run(NixlTransport("worker", memory, "UCX").open())
"""


@pytest.mark.skipif(not find_library("efa"), reason="the RDMA libraries are not installed")
def test_a_process_that_used_nixl_exits_cleanly_beside_the_systems_rdma_libraries():
    assert subprocess.run([sys.executable, "-c", OPEN_AND_EXIT]).returncode == 0
