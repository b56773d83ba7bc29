"""`role: auto` on Ray, with `builtin` workers, two routers and a restart of Serve's controller."""

import os
import signal

import pytest

from tests.support.auto_roles import auto_pool
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

LOG_LINE = "changing the role of worker {worker} from {from_role} to {to_role}: {reason}"


def test_a_worker_changes_role_under_load_and_no_stream_fails(tmp_path):
    with auto_pool(tmp_path) as pool:
        cluster = pool.cluster
        pids = {each["id"]: each["pid"] for each in cluster.workers()}
        with pool.streaming(), pool.sending_long_prompts():
            first = pool.next_change(0)
            assert (first["from_role"], first["to_role"]) == ("decode", "prefill")
            wait_until(lambda: LOG_LINE.format(**first) in cluster.output)
            wait_until(lambda: cluster.workers("decode")[0]["received_bytes"])
            assert {each["id"]: each["pid"] for each in cluster.workers()} == pids

            (controller,) = cluster.processes("ServeContr")
            controller.kill()
            wait_until(lambda: set(cluster.processes("ServeContr")) - {controller}, 120)
            assert [each["id"] for each in cluster.workers("prefill")] == [first["worker"]]

            # Only a policy that runs again can give the pool a decode worker back.
            os.kill(cluster.workers("decode")[0]["pid"], signal.SIGKILL)
            second = pool.next_change(1)
            assert (second["worker"], second["to_role"]) == (first["worker"], "decode")
        assert pool.streams_during(first)
        assert cluster.get("/v1/cluster")["role_changes"][0] == first
        cluster.wait_until_idle()
