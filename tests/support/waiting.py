"""Waits for a condition. The deadlines only end a broken test; they measure nothing."""

import asyncio
import time

DEADLINE_S = 60


async def eventually(condition):
    deadline_s = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline_s, "the condition never held"
        await asyncio.sleep(0.005)


def wait_until(condition, deadline_s=DEADLINE_S):
    deadline_s += time.monotonic()
    while not condition():
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.05)
