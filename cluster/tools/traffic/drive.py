"""Sends a workload's requests: each at its arrival time, or at a fixed concurrency."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext

from cluster.tools.traffic.request import Outcome, Request

Send = Callable[[Request], Awaitable[Outcome]]


async def drive(
    requests: Sequence[Request],
    send: Send,
    concurrency: int | None = None,
    on_outcome: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """Returns the outcomes of the counted requests, and cancels the others when those end.

    A turn of a conversation also waits for the reply to the turn before it.
    """
    clock = asyncio.get_running_loop().time
    outcomes: list[Outcome] = []
    counted = sum(request.is_counted for request in requests)
    all_in = asyncio.Event()
    slots = asyncio.Semaphore(concurrency or len(requests))
    running: set[asyncio.Task[None]] = set()
    conversations: defaultdict[tuple[str, int], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def serve(request: Request) -> None:
        key = request.model, request.conversation
        async with conversations[key] if request.conversation else nullcontext():
            outcome = await send(request)
        slots.release()
        if request.is_counted:
            outcomes.append(outcome)
            on_outcome()
            if len(outcomes) == counted:
                all_in.set()

    async with asyncio.TaskGroup() as group:
        began_s = clock()
        for request in requests:
            if concurrency is None and (wait_s := began_s + request.at_s - clock()) > 0:
                await asyncio.sleep(wait_s)
            await slots.acquire()
            if all_in.is_set():
                break
            running.add(task := group.create_task(serve(request)))
            task.add_done_callback(running.discard)
        await all_in.wait()
        for task in running:
            task.cancel()
    return outcomes
