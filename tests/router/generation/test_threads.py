import asyncio
import threading

import pytest

from router.generation.threads import PreprocessingThreads
from router.text.allowance import spend_on, spend_on_copies, spend_on_ids
from router.text.bounded_json import Body

BODY = Body(bytes(20_000), objects=10)


@pytest.mark.parametrize(
    ("body", "spend", "stays"),
    [
        (BODY, lambda: spend_on_ids(4096), True),
        (BODY, lambda: spend_on(["a new turn"]), True),
        (BODY, lambda: spend_on_ids(10_000), False),
        (BODY, lambda: spend_on(["word " * 1000]), False),
        (BODY, lambda: spend_on_copies(1 << 20), True),
        (BODY, lambda: spend_on_copies(30 << 20), False),
        (BODY._replace(objects=5000), lambda: None, False),
    ],
)
async def test_only_quick_work_stays_on_the_loop(body, spend, stays):
    def work():
        spend()
        return threading.current_thread()

    thread = await PreprocessingThreads().prepare(work, body, "tenant", asyncio.Event().wait)
    assert (thread is threading.current_thread()) == stays
