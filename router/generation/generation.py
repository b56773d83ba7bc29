"""The stream of deltas that `ServedModel.generate` returns."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Self

from protocol.errors import RequestError
from protocol.worker_pb2 import FEATURE_RETENTION
from router.dispatch.dispatcher import Dispatcher
from router.generation.delta import Delta
from router.generation.preprocessor import PreparedRequest
from router.observability.metrics.counts import Counts
from router.tenants.tenant import Tenant
from router.tenants.usage import Usage

_CLIENT_FAULTS = (408, 499)


class Generation:
    """Any thread may build it, and nothing runs until it is read on the router's event loop:

        with generation:
            async for deltas in generation:
                ...

    Entering charges the tenant for the prompts. Leaving stops the work and settles the charge.
    A request that is not streamed yields once, with a whole delta for each choice.
    """

    def __init__(
        self,
        request: PreparedRequest,
        tenant: Tenant,
        dispatcher: Dispatcher,
        counts: Counts,
        max_unread_tokens: int,
    ) -> None:
        self.request = request
        self.choices = choices = request.choices
        self.streamed = request.streamed
        self.dispatcher = dispatcher
        self.tenant_usage = tenant.usage
        self.counts = counts
        # On the monotonic clock. A transport sets the first to when the request reached it.
        self.arrived_s, self.started_s = monotonic(), 0.0
        self.max_unread_tokens = max_unread_tokens if self.streamed else math.inf
        self.unread_tokens = 0
        # The last delta of every choice has been read.
        self.is_read = False
        # If set, it is told of a stream's new delta, and the reader is left asleep.
        self.on_delta: Callable[[], None] | None = None
        n = request.choices_per_prompt
        self._by_prompt = [choices[start : start + n] for start in range(0, len(choices), n)]
        self.prompt_tokens = sum(each[0].order.prompt_tokens for each in self._by_prompt)
        self._tenant = tenant
        self._unfinished = len(choices)
        self._deltas: list[Delta] = []
        self._error: RequestError | None = None
        self._has_been_read = False
        self._reader: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._tenant.reserve(self.prompt_tokens)
        for index, choice in enumerate(self.choices):
            choice.attach(self, index)
        return self

    def __exit__(self, *_: object) -> None:
        self.on_delta = None
        self.stop()
        self._tenant.settle(self.prompt_tokens, self.usage())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        """An error is raised after the text that came before it, unless none has been read."""
        if self.is_read:
            raise StopAsyncIteration
        if not self.started_s:
            await self._submit()
        while self._error is None and not (self._deltas if self.streamed else not self._unfinished):
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._error is not None and not (self._deltas and self._has_been_read):
            raise self._error
        self._has_been_read, self.is_read = True, not self._unfinished
        return self._take()

    async def _submit(self) -> None:
        self.started_s = monotonic()
        for choice in self.choices:
            if choice.index:
                # Each takes a pass over its prompt, and there may be hundreds.
                await asyncio.sleep(0)
            if self._error is not None:
                return
            choice.state.may_be_refused = not choice.index
            self.dispatcher.submit(choice.state)

    def take_past_reader(self) -> list[Delta]:
        """The new deltas, if the reader is asleep. The last ones wake it, as an error does."""
        return [] if self._reader is None or self._reader.done() else self._take()

    def wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def abandon(self, why: RequestError) -> None:
        self.stop()
        self.fail(why)

    def stop(self) -> None:
        if not self._unfinished:
            return
        for choice in self.choices:
            self.dispatcher.cancel(choice.state)

    def usage(self) -> Usage:
        """So far. A prompt counts once, if it gave a token or its client left a worker with it."""
        was_left = self._error is None or self._error.status in _CLIENT_FAULTS
        usage = Usage()
        for choices in self._by_prompt:
            cached_tokens = []
            for choice in choices:
                usage.completion_tokens += choice.tokens
                usage.reasoning_tokens += choice.reasoning_tokens
                if choice.state.generated:
                    cached_tokens.append(choice.state.cached_tokens)
            if cached_tokens or (was_left and choices[0].state.was_started):
                usage.prompt_tokens += choices[0].order.prompt_tokens
                # Its other choices find in the cache what the first one had to compute.
                usage.cached_tokens += min(cached_tokens, default=0)
        return usage

    def ignored_param(self) -> str | None:
        """The parameter that asked to keep the prompt cached, if that cannot be promised.

        Such a request is served all the same. Agents always send one, and the reply is the same.
        """
        if (param := self.request.retention_param) is None:
            return None
        groups = self.dispatcher.fleet.groups.values()
        can_retain = all(FEATURE_RETENTION in group.features for group in groups)
        return None if can_retain and self.choices[0].order.retentions else param

    def close(self) -> None:
        """Frees its memory at once. Call it after the `with`, once its figures are recorded."""
        for choice in self.choices:
            choice.detach()

    # ---- From choices ----

    def new_delta(self, index: int) -> Delta:
        self._deltas.append(delta := Delta(index))
        if self.on_delta is not None:
            self.on_delta()
        elif self.streamed:
            self.wake()
        return delta

    def finish_choice(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self.wake()

    def fail(self, error: RequestError) -> None:
        if self._error is None and self._unfinished:
            self._error = error
            self.wake()

    def _take(self) -> list[Delta]:
        deltas, self._deltas, self.unread_tokens = self._deltas, [], 0
        for delta in deltas:
            self.choices[delta.index].unread = None
        return deltas
