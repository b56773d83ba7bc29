"""The gRPC port of a live cluster, while its routers are replaced."""

import asyncio

import psutil
import pytest

from tests.support.cluster import free_port
from tests.support.kserve import infer_request, kserve_client, text_of
from tests.support.live_scaling import run_redeployable
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


async def test_no_call_fails_in_a_rollout_and_every_port_is_on_loopback(tmp_path, word_model):
    port = free_port()
    config = {"model": str(word_model), "engine": "sim", "pools": {"decode": {}}}
    config["router"] = {"grpc_port": port}
    request = infer_request(str(word_model), "a", max_tokens=20)

    def router_pids():
        return {each["pid"] for each in cluster.get("/v1/cluster")["routers"]}

    def replace_routers():
        (old,) = router_pids()
        cluster.redeploy(config | {"api": {"model_aliases": ["ensemble"]}})
        wait_until(lambda: not psutil.pid_exists(old), 200)

    with run_redeployable(tmp_path, config) as cluster:
        listening = {
            each.laddr
            for process in [*cluster.processes("haproxy"), psutil.Process(*router_pids())]
            for each in process.net_connections()
            if each.status == psutil.CONN_LISTEN
        }
        (router,) = cluster.get("/v1/cluster")["routers"]
        own_port = int(router["grpc_address"].rpartition(":")[2])
        hosts = {each.ip for each in listening if each.port in (port, own_port)}
        assert {port, own_port} <= {each.port for each in listening}
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}

        async with kserve_client(f"127.0.0.1:{port}") as triton:
            expected = text_of(await triton.infer(request))
            idle = triton.stream()
            replacing = asyncio.create_task(asyncio.to_thread(replace_routers))
            while not replacing.done():
                assert text_of(await triton.infer(request)) == expected
            await replacing
            assert "open a new stream" in await idle.details()
            assert (
                text_of(await triton.infer(infer_request("ensemble", "a", max_tokens=20)))
                == expected
            )
