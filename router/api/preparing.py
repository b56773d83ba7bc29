"""Where a body is parsed, rendered and tokenised, so that it holds up nobody else."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from router.api.reading import Body
from router.refusals import overloaded
from router.text.allowance import OverAllowance, within_allowance

# About 2 ms of tokenising; more would show as a gap in other streams.
_MAX_INLINE_BYTES = 2048
# A body of token ids is quick too, or of a few long texts that the cache has nearly all of. So it
# is tried on the loop first: the way to a thread and back would cost more than the work.
_MAX_TRIED_BYTES = 64 << 10
_MAX_TRIED_OBJECTS = 512
# Larger bodies take turns in a thread of their own. That bounds the memory of tokenising them, and
# an ordinary prompt never waits behind one.
_MAX_ORDINARY_BYTES = 256 << 10
# For each tenant: minutes of work.
MAX_WAITING_BYTES = 256 << 20

T = TypeVar("T")


class Preparer:
    def __init__(self) -> None:
        self._ordinary = _Lane(threads=4)
        self._large = _Lane(threads=1)
        self._waiting_bytes: Counter[str] = Counter()

    async def try_inline(self, work: Callable[[], T], body: Body, tenant: str) -> T:
        """`work` may be begun twice."""
        body_bytes = len(body.data)
        if (
            _MAX_INLINE_BYTES < body_bytes <= _MAX_TRIED_BYTES
            and body.objects <= _MAX_TRIED_OBJECTS
        ):
            with suppress(OverAllowance):
                return within_allowance(work, _MAX_INLINE_BYTES)
        return await self.run(work, body_bytes, tenant)

    async def run(self, work: Callable[[], T], body_bytes: int, tenant: str) -> T:
        if body_bytes <= _MAX_INLINE_BYTES:
            return work()
        if self._waiting_bytes[tenant] + body_bytes > MAX_WAITING_BYTES:
            raise overloaded()
        lane = self._ordinary if body_bytes <= _MAX_ORDINARY_BYTES else self._large
        self._waiting_bytes[tenant] += body_bytes
        try:
            return await lane.run(work, tenant)
        finally:
            self._waiting_bytes[tenant] -= body_bytes


class _Lane:
    """A tenant's backlog waits outside the threads' queue, where another's next body passes it."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "prepare")
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(threads))

    async def run(self, work: Callable[[], T], tenant: str) -> T:
        async with self._turns[tenant]:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
