"""What a worker does for Ray Serve, without Ray."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

from protocol.worker_pb2 import Load
from worker.replica import WorkerReplica

_CONFIGURE_LOGGING = """
import logging.config, logging.handlers, sys
from protocol.logs import keep_log_buffers_open

logger = logging.getLogger("ray.serve")
logger.addHandler(logging.handlers.MemoryHandler(10, target=logging.FileHandler(sys.argv[1])))
keep_log_buffers_open(logger)
logger.warning("before")
logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
logger.error("after")
"""


def test_a_log_buffer_outlives_a_library_that_configures_logging(tmp_path):
    subprocess.run([sys.executable, "-c", _CONFIGURE_LOGGING, tmp_path / "log"], check=True)
    assert (tmp_path / "log").read_text() == "before\nafter\n"


async def test_a_drain_ends_when_the_engine_hangs():
    states = []

    def check_health():
        if states:
            raise RuntimeError("an engine step does not end")

    # Its one request never ends, so the drain alone would take ten minutes.
    worker = SimpleNamespace(
        engine=None, announce=states.append, load=lambda: Load(active_requests=1)
    )
    servers = [SimpleNamespace(worker=worker, worker_id="w")]
    replica = SimpleNamespace(_servers=servers, _check_engines=check_health, _find_peers=None)
    async with asyncio.timeout(60):
        await WorkerReplica._drain_while_healthy(replica)
    assert states == [Load.DRAINING]
