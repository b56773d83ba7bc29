"""One request in the library, read token by token."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


class LibraryRequest:
    """Hides that every iteration yields the same mutated object, with all tokens so far."""

    def __init__(self, result: Any) -> None:
        self._result = result
        self._taken = 0
        self._first_output: asyncio.Future[Any] = asyncio.ensure_future(anext(result))
        # Nobody may be left to hear that it failed.
        self._first_output.add_done_callback(lambda done: done.cancelled() or done.exception())

    @property
    def output(self) -> Any:
        return self._result.outputs[0]

    @property
    def finished(self) -> bool:
        return bool(self._result.finished)

    @property
    def cached_tokens(self) -> int:
        return int(self._result.cached_tokens or 0)

    @property
    def timing(self) -> Any:
        """The library's TimingMetrics, or None."""
        return getattr(self.output.request_perf_metrics, "timing_metrics", None)

    async def begun(self) -> None:
        """Wait for the first output. Cancelling the wait leaves the request as it is."""
        await asyncio.shield(self._first_output)

    async def advance(self) -> None:
        await anext(self._result)

    def take_tokens(self) -> Iterator[tuple[int, Any]]:
        """The tokens not taken yet, each with its log probabilities or None."""
        output = self.output
        logprobs = output.logprobs or ()
        while (position := self._taken) < len(output.token_ids):
            self._taken += 1
            yield output.token_ids[position], logprobs[position] if logprobs else None

    def abort(self) -> None:
        """Leaving a request unread does not stop it."""
        self._first_output.cancel()
        if not self.finished:
            # It raises if the library has died, which the health check reports.
            with suppress(Exception):
                self._result.abort()

    def abort_once_begun(self, latest_s: float) -> None:
        """For a request that is receiving KV: aborted now, its blocks could be reused mid-copy."""
        if self._first_output.done():
            self.abort()
            return
        timer = asyncio.get_running_loop().call_later(latest_s, self._first_output.cancel)

        def abort_now(_: object) -> None:
            timer.cancel()
            self.abort()

        self._first_output.add_done_callback(abort_now)
