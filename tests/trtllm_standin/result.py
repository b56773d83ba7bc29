"""A request's result: one object that every iteration mutates and yields again."""

import asyncio
import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(slots=True)
class CompletionOutput:
    index: int = 0
    token_ids: list[int] = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    disaggregated_params: Any = None
    request_perf_metrics: Any = None


@dataclass
class Response:
    output: CompletionOutput
    cached_tokens: int


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def deliver(responses: list[tuple["RequestOutput", Response | Exception]]) -> None:
    """The requests of one step wake in the same turn of their event loop."""
    for loop in {result._loop for result, _ in responses}:
        batch = [(result, response) for result, response in responses if result._loop is loop]
        if loop is None:
            _enqueue(batch)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(_enqueue, batch)


def _enqueue(batch: list) -> None:
    for result, response in batch:
        result._queue.put_nowait(response)


class RequestOutput:
    def __init__(self, abort: Callable[[], None], wants_logprobs: bool) -> None:
        self.outputs = [CompletionOutput()]
        self.finished = False
        self.cached_tokens = 0
        self.abort = abort
        self._wants_logprobs = wants_logprobs
        self._loop = running_loop()
        self._queue = asyncio.Queue() if self._loop else queue.Queue()

    def result(self) -> Self:
        assert self._loop is None, "this would block the event loop"
        while not self.finished:
            self._apply(self._queue.get())
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        assert self._loop is asyncio.get_running_loop(), "submitted on another loop, or on none"
        if self.finished:
            raise StopAsyncIteration
        self._apply(await self._queue.get())
        return self

    def _apply(self, response: Response | Exception) -> None:
        if isinstance(response, Exception):
            raise response
        output, new = self.outputs[0], response.output
        output.token_ids.extend(new.token_ids)
        output.logprobs.extend(new.logprobs)
        output.finish_reason = new.finish_reason
        output.disaggregated_params = new.disaggregated_params
        output.request_perf_metrics = new.request_perf_metrics
        self.cached_tokens = response.cached_tokens
        self.finished = new.finish_reason is not None
        if self._wants_logprobs:
            assert len(output.logprobs) >= len(output.token_ids)
