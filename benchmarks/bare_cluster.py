"""Routers and `sim` workers as plain processes: the data plane of a cluster, ready in a second.

Ray would take minutes to start 64 replicas, and carries no token once it has.
"""

import asyncio
import gc
import multiprocessing
import os
import socket
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from cluster.config.blueprint import ROLES
from kvtransfer.settings import TransferSettings
from protocol.model import ModelLimits, ModelSource
from protocol.rpc import Access
from router.control.interface import Scaling
from router.server import RouterServer
from router.settings import RouterSettings, RouterSpec, RoutingSpec
from worker.engines.paged.runner import StepWork
from worker.engines.sim.settings import SimSettings
from worker.server import WorkerServer, WorkerSpec
from worker.settings import Batching, EngineSpec, PoolSettings

MODEL = "sim"
_ACCESS = Access("the benchmark's secret")
BLOCK_TOKENS = 32
_ANSWER_DEADLINE_S = 45
# Children begin with all that has been imported. The parent starts no thread, so this is safe.
_FORKING = multiprocessing.get_context("fork")
# Of every worker, in every process.
step_s = _FORKING.RawValue("d", 0.0)


class Child:
    """Runs `serve(pipe, *arguments)` in a process of its own, until it is killed."""

    def __init__(self, serve: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        self._pipe, theirs = _FORKING.Pipe()

        async def run() -> None:
            await serve(theirs, *arguments)
            # The pipe closes if the parent dies.
            while True:
                await next_message(theirs)

        def main() -> None:
            self._pipe.close()
            uvloop.run(run())

        self._process = _FORKING.Process(target=main, daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self.tell = self._pipe.send

    def hear(self) -> Any:
        if not self._pipe.poll(_ANSWER_DEADLINE_S):
            raise TimeoutError(f"process {self.pid} did not answer")
        return self._pipe.recv()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


async def next_message(pipe: Connection) -> Any:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), readable.set)
    await readable.wait()
    loop.remove_reader(pipe.fileno())
    return pipe.recv()


class _SharedStep(SimSettings, frozen=True):
    def step_s(self, _work: StepWork) -> float:
        return step_s.value


async def serve_workers(pipe: Connection, model: Path, count: int, kv_tokens: int) -> None:
    """Answers with their addresses."""
    engine = EngineSpec(
        name="sim",
        model=ModelSource(str(model)),
        pool=PoolSettings(role="decode", kv_cache_tokens=kv_tokens),
        batching=Batching(step_tokens=16_384, max_sequences=8192),
        max_context_tokens=ModelLimits.read(model).max_context_tokens,
        block_tokens=BLOCK_TOKENS,
        sim=_SharedStep(),
    )
    spec = WorkerSpec("decode", engine, TransferSettings(transport="grpc"))
    servers = [WorkerServer(spec, ROLES["decode"], "127.0.0.1", _ACCESS) for _ in range(count)]
    for server in servers:
        await server.start()
    gc.freeze()
    pipe.send([server.address for server in servers])
    await next_message(pipe)


class _NoControlPlane:
    async def routers(self) -> list[dict[str, Any]]:
        return []

    def config_problems(self) -> list[str]:
        return []

    def scaling(self) -> Scaling:
        return Scaling()


async def serve_router(pipe: Connection, model: Path, addresses: list[str]) -> None:
    """Answers with its port, once it has a stream to every worker."""
    spec = RouterSpec(
        model=ModelSource(str(model)),
        served_name=MODEL,
        max_context_tokens=ModelLimits.read(model).max_context_tokens,
        block_tokens=BLOCK_TOKENS,
        # Steps that are slowed on purpose must not have requests refused.
        settings=RouterSettings(max_wait_s=1e6),
        pools={"decode": "decode"},
    )
    router = RouterServer(RoutingSpec((spec,)), _ACCESS, _NoControlPlane())
    router.model.connections.connect(addresses)
    listener = socket.create_server(("127.0.0.1", 0))
    options = {"lifespan": "off", "log_config": None, "access_log": False}
    server = uvicorn.Server(uvicorn.Config(router.app, http=router.fast_path.protocol, **options))
    serving = asyncio.create_task(server.serve([listener]))
    while not server.started or len(router.model.dispatcher.workers) < len(addresses):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    # Both as in a replica.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()
    pipe.send(listener.getsockname()[1])
    await next_message(pipe)
    serving.cancel()
