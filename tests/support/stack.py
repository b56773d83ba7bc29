"""A router on a real HTTP port and its workers, all in the test's process: a cluster less Ray."""

import asyncio
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import openai
import uvicorn

from router.control.interface import Scaling
from router.server import RouterServer
from router.settings import ApiSettings, RouterSettings, RouterSpec, RoutingSpec, SloSettings
from tests.support.waiting import eventually
from tests.support.word_model import ids_of
from tests.support.workers import ACCESS, is_idle, start_worker

MODEL = "tiny"


@dataclass
class Reply:
    tokens: list
    trace: dict
    cached_tokens: int


class Stack:
    def __init__(self, *specs, api=None, tenants=(), slo=None, fast_path=True, **settings):
        """Without `fast_path` a reply goes through ASGI, as it does behind Serve's own proxy."""
        self._fast_path = fast_path
        self._specs = specs
        self._settings = RouterSettings(**settings)
        self._sections = {
            "api": ApiSettings(**api or {}),
            "tenants": tenants,
            "slo": SloSettings(**slo or {}),
        }
        self.workers = []
        self.control_plane = StillControlPlane()

    def routing_spec(self):
        engine = self._specs[0].engine
        spec = RouterSpec(
            model=engine.model,
            served_name=MODEL,
            max_context_tokens=engine.max_context_tokens,
            block_tokens=engine.block_tokens,
            settings=self._settings,
            pools={each.pool_name: each.engine.pool.role for each in self._specs},
            pool_context_tokens={s.pool_name: s.engine.max_context_tokens for s in self._specs},
            **self._sections,
        )
        return RoutingSpec((spec,))

    async def __aenter__(self):
        self.router = RouterServer(self.routing_spec(), ACCESS, self.control_plane)
        self.control_plane.listed.append(await self.router.start("router-0", "127.0.0.1"))
        self.listener = listener = socket.create_server(("127.0.0.1", 0))
        # Connections inherit its options. Without this one, each reply waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        http = self.router.fast_path.protocol if self._fast_path else "auto"
        self._server = uvicorn.Server(uvicorn.Config(self.router.app, http=http, log_config=None))
        self._serving = asyncio.create_task(self._server.serve([listener]))
        self.http = aiohttp.ClientSession(self.url)
        self.client = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            default_headers={"X-Baton-Trace": "1"},
            http_client=plain_http_client(),
        )
        for each in self._specs:
            await self.add_worker(each)
        return self

    async def __aexit__(self, *_):
        await self.client.close()
        await self.http.close()
        await self.router.close()
        await _stop_promptly(self._server, self._serving)
        for worker in self.workers:
            await worker.close()

    async def add_worker(self, spec):
        return await self.join(await start_worker(spec), spec.model_key)

    async def join(self, worker, model_key=""):
        self.workers.append(worker)
        (model,) = (each for each in self.router.models if each.spec.model_key == model_key)
        model.connect([worker.address])
        await eventually(lambda: worker.worker_id in model.dispatcher.workers)
        return worker

    def worker(self, id_or_role):
        return next(each for each in self.workers if each.worker_id.startswith(id_or_role))

    def load(self, id_or_role):
        return self.worker(id_or_role).worker.load()

    async def complete(self, prompt, max_tokens=8, **options):
        return await self.client.completions.create(
            model=MODEL, prompt=prompt, max_tokens=max_tokens, **{"temperature": 0} | options
        )

    async def greedy(self, prompt, max_tokens=8):
        reply = await self.complete(prompt, max_tokens, extra_body={"ignore_eos": True})
        cached_tokens = reply.usage.prompt_tokens_details.cached_tokens
        return Reply(ids_of(reply.choices[0].text), reply.baton, cached_tokens)

    async def wait_until_idle(self):
        views = self.router.model.dispatcher.workers
        await eventually(
            lambda: (
                all(is_idle(self.load(each)) for each in views)
                and not any(view.requests or view.queued_tokens for view in views.values())
                and all(view.free_blocks == view.hello.total_blocks for view in views.values())
            )
        )


def plain_http_client():
    """It trusts no certificate authority, as loading them takes longer than most tests do."""
    return openai.DefaultAsyncHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


async def _stop_promptly(server, serving):
    """The steps of uvicorn's own shutdown, without the 0.2 s that it sleeps."""
    serving.cancel()
    with suppress(asyncio.CancelledError):
        await serving
    for listener in server.servers:
        listener.close()
    state = server.server_state
    for connection in list(state.connections):
        connection.shutdown()
    await eventually(lambda: not state.connections and not state.tasks)
    await server.lifespan.shutdown()


class StillControlPlane:
    """It says whatever the test puts in it."""

    def __init__(self):
        self.listed = []
        self.refused = []
        self.state = Scaling()

    async def routers(self):
        return self.listed

    def config_problems(self):
        return self.refused

    def scaling(self):
        return self.state
