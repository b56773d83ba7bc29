"""A router's graceful shutdown: new requests are refused, and open ones get time to finish."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from protocol.errors import RequestError
from protocol.logs import log
from router.http.context import RequestContext
from router.http.endpoint import Handler, Operation

_POLL_S = 0.05
# For the requests that are ended to write their errors. A client that does not read gets none.
_WRITE_ERRORS_S = 1


class Shutdown:
    def __init__(self) -> None:
        self._has_begun = False
        # The task of each open request. An `asyncio.timeout` for each would cost more CPU.
        self._open: dict[asyncio.Task[Any], RequestContext] = {}
        self._interrupted: set[asyncio.Task[Any]] = set()

    def guard(self, operations: Sequence[Operation]) -> list[Operation]:
        """Every POST does work. The other routes, such as the metrics, answer to the end."""
        return [
            replace(each, handler=self._guarded(each.handler)) if each.method == "POST" else each
            for each in operations
        ]

    def refuse_if_begun(self) -> None:
        if self._has_begun:
            raise _error("the server is shutting down and takes no new requests; try again")

    async def drain(self, timeout_s: float) -> None:
        """Returns once every open request has finished, or has been ended with an error."""
        self._has_begun = True
        await self._wait_for_requests(timeout_s)
        if not self._open:
            return
        log.warning("ending %d request(s) that did not finish in %g s", len(self._open), timeout_s)
        for task, context in list(self._open.items()):
            if context.generation is None:
                self._interrupted.add(task)
                task.cancel()
            else:
                context.generation.abandon(_unfinished())
        await self._wait_for_requests(_WRITE_ERRORS_S)

    def _guarded(self, handler: Handler) -> Handler:
        async def handle(context: RequestContext) -> Response | None:
            self.refuse_if_begun()
            task = asyncio.current_task()
            assert task is not None
            self._open[task] = context
            try:
                return await handler(context)
            except asyncio.CancelledError:
                if task in self._interrupted and not task.uncancel():
                    raise _unfinished() from None
                raise
            finally:
                del self._open[task]

        return handle

    async def _wait_for_requests(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._open:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)


def _unfinished() -> RequestError:
    return _error("the server shut down before this request had finished; send it again")


def _error(message: str) -> RequestError:
    return RequestError(message, status=503, code="shutting_down")
