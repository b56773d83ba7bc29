"""Makes routers start queued long prompts in turn, oldest first, without coordinating.

All routers learn at once that a worker has room, and would all send it a request. So each router
pauses first, more briefly for an older request, and by then sees any request that went ahead.
"""

import asyncio
from collections.abc import Callable

from protocol.step_costs import LONG_PROMPT_TOKENS
from router.dispatch.queue import RequestQueue
from router.fleet.fleet import Fleet

# Requests a quarter of a second apart in age then differ by about a round trip to a worker.
_LONGEST_PAUSE_S = 0.04
_NO_PAUSE_AT_AGE_S = 10


class QueueBackoff:
    def __init__(
        self,
        waiting: RequestQueue,
        fleet: Fleet,
        clock: Callable[[], float],
        let_in: Callable[[], None],
    ) -> None:
        self._waiting = waiting
        self._fleet = fleet
        self._clock = clock
        self._let_in = let_in
        self._timer: asyncio.TimerHandle | None = None

    def open_in_turn(self) -> None:
        if (pause_s := self._pause_s()) <= 0:
            self._open()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(pause_s, self._open)

    def _pause_s(self) -> float:
        worker = next(iter(self._fleet.workers.values()), None)
        if worker is None or worker.report.routers < 2 or not self._waiting:
            return 0
        request, since_s = self._waiting.next_up()
        if request.generated or request.template.prompt_tokens < LONG_PROMPT_TOKENS:
            return 0
        return _LONGEST_PAUSE_S * (1 - (self._clock() - since_s) / _NO_PAUSE_AT_AGE_S)

    def _open(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._let_in()
