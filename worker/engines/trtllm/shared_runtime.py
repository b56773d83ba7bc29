"""The one `LLM` of a replica, and the engines that serve through it.

With attention data parallelism, each rank has a KV cache and a batch of its own, and so is a worker
of its own to the routers. Otherwise there is one engine.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial

from kvtransfer.settings import TransferSettings
from worker.engines.external.threads import DaemonThread
from worker.engines.trtllm.runtime import POLL_INTERVAL_S, Polled, Runtime
from worker.settings import EngineSpec

# A reader ends a lease before it copies, so a worker that stops gives the last copy this long.
LAST_COPY_S = 1.0


class SharedRuntime:
    """The first engine to start loads the library, and the last to leave shuts it down."""

    def __init__(self, spec: EngineSpec) -> None:
        self.runtime: Runtime | None = None
        self._spec = spec
        self._thread: DaemonThread | None = None
        self._loading = asyncio.Lock()
        self._news: dict[int, asyncio.Queue[Polled | Exception]] = {}
        self._polling: asyncio.Task[None] | None = None
        self._copies_end_s = 0.0

    def join(self, rank: int) -> None:
        """Every engine joins before any starts, so that none misses an event."""
        self._news[rank] = asyncio.Queue()

    async def load(self, transfer: TransferSettings) -> Runtime:
        async with self._loading:
            if self.runtime is None:
                self._thread = thread = DaemonThread("TensorRT-LLM")
                self.runtime = await thread.call(partial(Runtime, self._spec, transfer))
                await thread.call(self.runtime.warm_up)
                self._polling = asyncio.create_task(self._poll(self.runtime, thread))
            return self.runtime

    async def follow(self, rank: int) -> AsyncIterator[Polled]:
        """The rank's events and statistics. Raises once the library has failed."""
        while not isinstance(news := await self._news[rank].get(), Exception):
            yield news
        raise news

    def note_copy(self) -> None:
        self._copies_end_s = time.monotonic() + LAST_COPY_S

    async def leave(self, rank: int) -> None:
        del self._news[rank]
        if self._news or self._thread is None:
            return
        if self._polling is not None:
            self._polling.cancel()
        try:
            if self.runtime is not None:
                await asyncio.sleep(self._copies_end_s - time.monotonic())
                await self._thread.call(self.runtime.shutdown)
        finally:
            self._thread.stop()

    async def _poll(self, runtime: Runtime, thread: DaemonThread) -> None:
        try:
            while True:
                of_ranks = await thread.call(runtime.poll)
                for rank, news in self._news.items():
                    news.put_nowait(of_ranks[rank])
                await asyncio.sleep(POLL_INTERVAL_S)
        except Exception as error:
            for news in self._news.values():
                news.put_nowait(error)
