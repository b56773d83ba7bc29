"""The gRPC port of a real HAProxy, which Serve's own code configures, without a Ray cluster.

The routers are in this process. As on a node without a router, HAProxy knows only their addresses.
"""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import grpc
import pytest
from grpc import StatusCode

from router.grpc.server import MAX_MESSAGE_BYTES
from tests.router.api.test_triton_grpc import ENDLESS, STREAM_ROUTE, failure, read_all
from tests.support.api_stack import ApiStack, key_of
from tests.support.certificates import save_certificate
from tests.support.kserve import infer_request, is_final, kserve_client
from tests.support.stack import MODEL
from tests.support.waiting import eventually

# HAProxy has other ports, which are fixed.
pytestmark = [pytest.mark.slow, pytest.mark.isolated]
PORT = 8001
ADDRESS = f"127.0.0.1:{PORT}"
SHORT = infer_request(MODEL, "a", max_tokens=2)
KEY = {"metadata": [("authorization", f"Bearer {key_of('a')}")]}


class Node:
    def __init__(self, folder):
        from ray.serve._private import haproxy

        from cluster.ray import compat, haproxy_manager
        from cluster.ray.haproxy_grpc import GrpcRouters
        from cluster.ray.https import Certificate

        self._serve, self.registered = haproxy, []
        self.certificate, self.routers = Certificate(), GrpcRouters(lambda _app: self)
        compat.HAPROXY_TEMPLATE.replace(haproxy_manager._TEMPLATE)
        config = haproxy_manager._config(
            self.certificate,
            self.routers,
            socket_path=f"{folder}/admin",
            server_state_base=str(folder),
            server_state_file=f"{folder}/state",
        )
        self.api = haproxy.HAProxyApi(config, config_file_path=f"{folder}/haproxy.cfg")
        self.managed = compat.ManagedHAProxy(
            SimpleNamespace(_haproxy=self.api, event_loop=None, _reload_lock=asyncio.Lock())
        )
        self.managed.before_each_reload(partial(self.routers.update, self.managed))

    def entries(self, _roster):
        return [json.dumps({"identity": each}).encode() for each in self.registered]

    async def route_to(self, **stacks):
        self.registered = [
            stack.control_plane.listed[0] | {"id": f"router-{name}"}
            for name, stack in stacks.items()
        ]
        servers = [
            self._serve.ServerConfig(f"baton-router-{name}", *stack.listener.getsockname())
            for name, stack in stacks.items()
        ]
        backend = self._serve.BackendConfig(
            "http-baton", "/", servers=servers, app_name="baton", http_health_check_path="/health"
        )
        self.api.set_backend_configs({backend.name: backend})
        await self.managed.reload()


@asynccontextmanager
async def running_node(tmp_path_factory):
    # A socket's path has to be short.
    node = Node(tmp_path_factory.mktemp("ha"))
    await node.managed.start()
    try:
        yield node
    finally:
        await node.api.stop()


def router(word_model):
    return ApiStack(word_model, step_ms=2, tenants={"a": {}}, grpc_port=PORT)


def served(stack):
    return sum(n for (_, _, outcome), n in stack.router.counts.requests.items() if outcome == "ok")


async def test_one_address_leads_to_every_router_and_outlasts_them(tmp_path_factory, word_model):
    async with (
        running_node(tmp_path_factory) as node,
        router(word_model) as old,
        router(word_model) as new,
        kserve_client(ADDRESS) as triton,
    ):
        await node.route_to(old=old)
        stream = triton.stream(**KEY)
        await stream.write(infer_request(MODEL, "a", **ENDLESS | {"max_tokens": 2000}))
        await stream.read()

        await node.route_to(old=old, new=new)
        await asyncio.gather(*(triton.infer(SHORT, **KEY) for _ in range(150)))
        assert min(served(old), served(new)) > 10

        await node.route_to(new=new)
        draining = asyncio.create_task(old.router.drain())
        await asyncio.gather(*(triton.infer(SHORT, **KEY) for _ in range(10)))
        while not is_final(last := await stream.read()):
            pass
        assert last.error_message == ""
        code, message = await failure(stream.read())
        assert (code, "open a new stream" in message) == (StatusCode.UNAVAILABLE, True)
        await draining

        await new.router.close()
        assert (await failure(triton.infer(SHORT, **KEY)))[0] == StatusCode.UNAVAILABLE


async def test_errors_and_cancellations_pass_through(tmp_path_factory, word_model):
    async with (
        running_node(tmp_path_factory) as node,
        router(word_model) as stack,
        kserve_client(ADDRESS) as triton,
    ):
        await node.route_to(only=stack)
        large, oversized = (infer_request(MODEL, "a" * n) for n in (1 << 20, 4 * MAX_MESSAGE_BYTES))
        for _ in range(10):
            for call in (triton.infer(SHORT), triton.infer(large), read_all(triton.stream())):
                assert (await failure(call))[0] == StatusCode.UNAUTHENTICATED
            assert (await failure(triton.infer(oversized, **KEY)))[0].name == "RESOURCE_EXHAUSTED"

        counted = stack.router.counts.requests
        stream = triton.stream(infer_request(MODEL, "a", **ENDLESS), **KEY)
        await stream.read()
        stream.cancel()
        await eventually(lambda: counted[STREAM_ROUTE, "a", "cancelled"])
        whole = infer_request(MODEL, "a", **ENDLESS | {"stream": False})
        before = len(stack.orders)
        call = triton.infer(whole, **KEY)
        await eventually(lambda: len(stack.orders) > before)
        call.cancel()
        await stack.wait_until_idle()
        assert served(stack) == 0


async def test_the_port_waits_until_it_is_free_and_takes_the_apis_certificate(
    tmp_path_factory, tmp_path, word_model
):
    async with (
        running_node(tmp_path_factory) as node,
        router(word_model) as stack,
        aiohttp.ClientSession("http://127.0.0.1:8000") as http,
    ):
        for path, keys in [("/v2/health/ready", ["error"]), ("/info", ["error", "error_type"])]:
            async with http.get(path) as response:
                error = await response.json()
            assert (response.status, list(error), type(error["error"])) == (503, keys, str)

        with socket.create_server(("127.0.0.1", PORT)):
            await node.route_to(only=stack)
            async with aiohttp.request("GET", "http://127.0.0.1:8000/ready") as response:
                assert response.status == 200
        https = save_certificate(tmp_path)
        node.certificate.update(https)
        following = asyncio.create_task(node.routers.follow(node.managed))
        authority = await asyncio.to_thread(Path(https.cert_file).read_bytes)
        async with kserve_client(ADDRESS, grpc.ssl_channel_credentials(authority)) as triton:
            await triton.infer(SHORT, wait_for_ready=True, timeout=30, **KEY)
        async with kserve_client(ADDRESS) as plain:
            assert (await failure(plain.infer(SHORT, **KEY)))[0] == StatusCode.UNAVAILABLE
        following.cancel()
