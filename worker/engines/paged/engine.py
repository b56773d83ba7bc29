"""An engine made of the scheduler, a runner and the worker's exchange."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange, parse_ticket
from protocol.logs import log
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import Ending, KvLayout, Load, WorkOrder
from worker.engines.interface import EngineInfo, Report
from worker.engines.paged.runner import Runner
from worker.engines.paged.scheduler import Fetch, Scheduler
from worker.settings import EngineSpec


class PagedEngine:
    """The scheduler lives on the event loop, and so needs no lock. Only the runner has a thread."""

    _runner: Runner
    _scheduler: Scheduler
    _report: Callable[[Report], None]

    def __init__(
        self, spec: EngineSpec, exchange: Exchange, build_runner: Callable[[EngineSpec], Runner]
    ) -> None:
        self._spec = spec
        self._exchange = exchange
        self._build_runner = build_runner
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="runner")
        self._has_work = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

    async def start(self, report: Callable[[Report], None]) -> EngineInfo:
        spec = self._spec
        loop = asyncio.get_running_loop()
        self._report = report
        self._runner = await loop.run_in_executor(self._thread, self._build_runner, spec)
        memory = self._runner.memory
        self._scheduler = Scheduler(
            memory.total_blocks, spec.block_tokens, spec.batching, time.monotonic, self._offer
        )
        layout = KvLayout(
            engine=spec.name,
            model=spec.model.name,
            revision=spec.model.revision,
            kv_dtype=self._runner.kv_dtype,
            block_tokens=spec.block_tokens,
            block_bytes=memory.block_bytes,
            details={"weights": spec.weights},
        )
        await self._exchange.open(layout, memory)
        self._tasks.add(asyncio.create_task(self._run_steps()))
        pool_tokens = memory.total_blocks * spec.block_tokens
        return EngineInfo(
            layout=layout,
            max_context_tokens=min(spec.max_context_tokens, pool_tokens),
            total_blocks=memory.total_blocks,
            vocab_size=self._runner.vocab_size,
        )

    def submit(self, order: WorkOrder) -> None:
        if self._failure is not None:
            self._report(Report(endings=[_failed(order.order_id)]))
            return
        self._scheduler.add(order, _usable_ticket(order))
        self._changed()

    def cancel(self, order_id: int) -> None:
        self._scheduler.cancel(order_id)
        self._changed()

    def load(self) -> Load:
        load = self._scheduler.load()
        load.leases = len(self._exchange.leases)
        for totals in self._exchange.meter.totals.values():
            load.received_bytes += totals.bytes
            load.copy_s += totals.seconds
        return load

    def check_health(self) -> None:
        if self._failure is not None:
            raise RuntimeError("an engine step failed") from self._failure

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._thread.shutdown(wait=False)

    async def _run_steps(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while True:
                self._has_work.clear()
                plan = self._scheduler.plan()
                self._start_fetches()
                if plan is None:
                    await self._has_work.wait()
                    continue
                drawn = await loop.run_in_executor(self._thread, self._runner.run, plan.chunks)
                self._report(self._scheduler.apply(drawn))
        except Exception as error:
            # A device that failed once cannot be trusted: the health check gets us replaced.
            log.exception("an engine step failed")
            self._failure = error
            self._report(Report(endings=[_failed(each) for each in self._scheduler.order_ids()]))

    def _changed(self) -> None:
        self._start_fetches()
        self._has_work.set()
        self._report(Report(block_changes=self._scheduler.pool.take_changes()))

    def _start_fetches(self) -> None:
        for fetch in self._scheduler.take_fetches():
            task = asyncio.create_task(self._fetch(fetch))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _fetch(self, fetch: Fetch) -> None:
        on_settled = partial(self._release_blocks, fetch.into)
        try:
            pulled = await self._exchange.pull(
                fetch.ticket, fetch.skip_blocks, fetch.into, on_settled
            )
        except Exception as error:  # whatever went wrong, the order can still be computed here
            log.warning("KV transfer failed, so the prompt is computed again: %s", error)
            self._scheduler.fetch_failed(fetch)
        else:
            self._scheduler.fetch_succeeded(fetch, pulled.transport)
        self._changed()

    def _offer(self, order_id: int, tokens: int, blocks: list[int]) -> bytes:
        on_end = partial(self._release_blocks, blocks)
        return self._exchange.offer(order_id, tokens, on_end, blocks=blocks)

    def _release_blocks(self, blocks: list[int]) -> None:
        self._scheduler.release_blocks(blocks)
        self._changed()


def _usable_ticket(order: WorkOrder) -> Ticket | None:
    try:
        ticket = parse_ticket(order.ticket)
    except TransferError:
        return None
    return ticket if 0 < ticket.tokens < len(order.tokens) else None


def _failed(order_id: int) -> Ending:
    return Ending(order_id=order_id, reason=Ending.FAILED, detail="the engine failed")
