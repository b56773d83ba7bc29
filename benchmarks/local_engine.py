"""An engine in this process, driven through the interface that its worker uses."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cluster.config.blueprint import ROLES
from kvtransfer.settings import TransferSettings
from protocol.worker_pb2 import Ending, OrderStart
from tests.support.workers import ACCESS, make_order
from worker.engines.interface import Engine, Report
from worker.server import WorkerServer, WorkerSpec
from worker.settings import EngineSpec


@dataclass
class Run:
    starts: list[OrderStart] = field(default_factory=list)
    # Of all its orders, as they came.
    tokens: list[int] = field(default_factory=list)
    # For each step that gave tokens: the seconds since the orders were submitted, and how many.
    steps: list[tuple[float, int]] = field(default_factory=list)

    def tokens_per_s(self) -> float:
        """After the first step."""
        return (len(self.tokens) - self.steps[0][1]) / (self.steps[-1][0] - self.steps[0][0])


class LocalEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._run, self._began_s = Run(), 0.0
        self._endings: asyncio.Queue[Ending] = asyncio.Queue()

    async def run(self, prompts: Sequence[Sequence[int]], **sampling: object) -> Run:
        orders = [make_order(each, **sampling) for each in prompts]
        self._run, self._began_s = Run(), time.perf_counter()
        for order in orders:
            self.engine.submit(order)
        for _ in orders:
            if (ending := await self._endings.get()).reason not in (Ending.LENGTH, Ending.STOP):
                raise RuntimeError(ending.detail)
        return self._run

    def on_report(self, report: Report) -> None:
        self._run.starts += report.starts
        self._run.tokens += [token for _, token, _ in report.tokens]
        if report.tokens:
            self._run.steps.append((time.perf_counter() - self._began_s, len(report.tokens)))
        for ending in report.endings:
            self._endings.put_nowait(ending)


@asynccontextmanager
async def local_engine(spec: EngineSpec) -> AsyncIterator[LocalEngine]:
    worker_spec = WorkerSpec("bench", spec, TransferSettings(transport="grpc"))
    server = WorkerServer(worker_spec, ROLES[spec.pool.role], "127.0.0.1", ACCESS)
    local = LocalEngine(server.engine)
    try:
        await server.engine.start(local.on_report)
        yield local
    finally:
        await server.close()
