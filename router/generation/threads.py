"""Where a body is parsed, rendered and tokenised, so that it holds up nobody else."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from router.generation.budget import Budget, Claim
from router.generation.errors import client_gone
from router.text.allowance import OverAllowance, until_withdrawn, within_allowance
from router.text.bounded_json import MAX_BODY_BYTES, Body

# About 2 ms of tokenising; more would show as a gap in other streams.
_MAX_INLINE_BYTES = 2048
# A body of token ids is quick too, or of a few long texts that the cache has nearly all of. So it
# is tried on the loop first: the way to a thread and back would cost more than the work.
_MAX_TRIED_BYTES = 64 << 10
_MAX_TRIED_OBJECTS = 512
# The threads for bodies of up to each size. Few threads for large bodies bound the memory of
# tokenising them, and a prompt never waits behind one of a larger class.
_THREADS = {256 << 10: 4, 1 << 20: 1, MAX_BODY_BYTES: 1}
# Minutes of work.
MAX_WAITING_BYTES = 256 << 20

T = TypeVar("T")
# Returns once the client has disconnected.
Departure = Callable[[], Coroutine[Any, Any, None]]


class PreprocessingThreads:
    def __init__(self, *, is_shared: bool = False) -> None:
        self.budget = Budget(
            "bodies waiting to be tokenised", MAX_WAITING_BYTES, is_shared=is_shared
        )
        self._lanes = {most_bytes: _Lane(threads) for most_bytes, threads in _THREADS.items()}

    async def prepare(
        self, work: Callable[[], T], body: Body, tenant: str, departure: Departure
    ) -> T:
        """`work` may be begun twice. It is dropped if the client leaves."""
        body_bytes = len(body.data)
        if body_bytes <= _MAX_INLINE_BYTES:
            return work()
        if body_bytes <= _MAX_TRIED_BYTES and body.objects <= _MAX_TRIED_OBJECTS:
            with suppress(OverAllowance):
                return within_allowance(work, _MAX_INLINE_BYTES)
        lane = next(lane for most_bytes, lane in self._lanes.items() if body_bytes <= most_bytes)
        with Claim(self.budget, tenant) as claim:
            claim.resize(body_bytes)
            running = asyncio.create_task(lane.run(work, tenant))
            watching = asyncio.create_task(departure())
            watching.add_done_callback(lambda _: running.cancel())
            try:
                return await running
            except asyncio.CancelledError:
                if watching.done():
                    raise client_gone() from None
                raise
            finally:
                watching.cancel()


class _Lane:
    """A tenant's backlog waits outside the threads' queue, where another's next body passes it."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "prepare")
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(threads))

    async def run(self, work: Callable[[], T], tenant: str) -> T:
        loop, withdrawn = asyncio.get_running_loop(), threading.Event()
        async with self._turns[tenant]:
            running = loop.run_in_executor(self._threads, until_withdrawn, work, withdrawn)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                withdrawn.set()
                # The body stays in memory, and so in the budget, until the thread lets go of it.
                await asyncio.gather(running, return_exceptions=True)
                raise
