"""A request's replies as an HTTP handler sees them: text that arrives in deltas."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Literal, NamedTuple

from protocol.errors import RequestError
from protocol.worker_pb2 import TokenLogprobs, WorkOrder
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import FinishReason, RequestState
from router.observability.metrics.counts import Counts
from router.observability.metrics.histogram import BOUNDS_S
from router.tenants.usage import Usage
from router.text.detokenizer import Detokenizer
from router.text.reply_parser import Part, ReplyParser
from router.text.stop_strings import StopStrings

_CLIENT_FAULTS = (408, 499)


class Scored(NamedTuple):
    """A copy, as the worker's message would keep its whole frame in memory."""

    token: int
    # Where its text starts in the choice's.
    offset_chars: int
    logprob: float
    # Tokens with their log probabilities, most likely first.
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, token: int, offset_chars: int, logprobs: TokenLogprobs) -> "Scored":
        top = list(zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True))
        return cls(token, offset_chars, logprobs.logprob, top)


class Delta:
    """What one choice has gained since it was last read."""

    __slots__ = ("finish_reason", "index", "parts", "scores", "text")

    def __init__(self, index: int) -> None:
        self.index = index
        # A choice that has a parser gives parts in place of text.
        self.text = ""
        self.parts: list[Part] = []
        self.scores: list[Scored] = []
        # Set on the choice's last delta.
        self.finish_reason: FinishReason | Literal["tool_calls"] | None = None


@dataclass(slots=True)
class Choice:
    """One sequence to generate, and how to read its tokens."""

    order: WorkOrder
    # Of the leading blocks, as far as they are known.
    block_keys: list[int]
    detokenizer: Detokenizer
    stops: StopStrings | None = None
    parser: ReplyParser | None = None
    # The client asked for no token, but a worker scores a prompt only on its way to one.
    silent: bool = False


class Reply:
    """The choices of one request, those of each prompt together. Any thread may build it.

    Text is made as tokens arrive, so a stop string stops the work however slow the client is.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        choices: list[Choice],
        tenant_usage: Usage,
        counts: Counts,
        *,
        choices_per_prompt: int,
        max_unread_tokens: int | None,
    ) -> None:
        """With no `max_unread_tokens` there is one read, of a whole delta for each choice."""
        self.dispatcher = dispatcher
        self.tenant_usage = tenant_usage
        self.counts = counts
        # On the monotonic clock: when the request came, and when it was ready for workers.
        self.arrived_s = self.started_s = 0.0
        self.streamed = max_unread_tokens is not None
        self.max_unread_tokens = max_unread_tokens
        self.unread_tokens = 0
        self._unfinished = len(choices)
        # The last delta of every choice has been read.
        self.is_read = False
        self.generations = [Generation(self, *each) for each in enumerate(choices)]
        self._by_prompt = [
            self.generations[start : start + choices_per_prompt]
            for start in range(0, len(choices), choices_per_prompt)
        ]
        self.prompt_tokens = sum(each[0].state.template.prompt_tokens for each in self._by_prompt)
        # If set, it is told of a stream's new delta, and the reader is left asleep.
        self.on_delta: Callable[[], None] | None = None
        self._deltas: list[Delta] = []
        self._error: RequestError | None = None
        self._has_been_read = False
        self._reader: asyncio.Future[None] | None = None

    async def start(self, arrived_s: float) -> None:
        self.arrived_s, self.started_s = arrived_s, monotonic()
        for generation in self.generations:
            if generation.index:
                # Each takes a pass over its prompt, and there may be hundreds.
                await asyncio.sleep(0)
            if self._error is not None:
                return
            generation.state.may_be_refused = not generation.index
            self.dispatcher.submit(generation.state)

    async def read(self) -> list[Delta]:
        """Wait for news. An error is raised after the text before it, unless none has been read."""
        while self._error is None and not (self._deltas if self.streamed else not self._unfinished):
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._error is not None and not (self._deltas and self._has_been_read):
            raise self._error
        self._has_been_read, self.is_read = True, not self._unfinished
        return self._take()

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
        for generation in self.generations:
            self.dispatcher.cancel(generation.state)

    def usage(self) -> Usage:
        """So far. A prompt counts once, if it gave a token or its client left a worker with it."""
        was_left = self._error is None or self._error.status in _CLIENT_FAULTS
        usage = Usage()
        for generations in self._by_prompt:
            states = [each.state for each in generations if each.state.generated]
            if states or (was_left and generations[0].state.was_started):
                usage.prompt_tokens += generations[0].state.template.prompt_tokens
                # Its other choices find in the cache what the first one had to compute.
                usage.cached_tokens += min((state.cached_tokens for state in states), default=0)
            usage.completion_tokens += sum(each.tokens for each in generations)
            usage.reasoning_tokens += sum(each.reasoning_tokens for each in generations)
        return usage

    def close(self) -> None:
        """Once stopped. Breaks the cycles, or each prompt would stay until a full collection."""
        for generation in self.generations:
            del generation.state
        self.generations, self._by_prompt = [], []

    # ---- From generations ----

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
            self.generations[delta.index].unread = None
        return deltas


class Generation:
    """Listens to the job of one choice."""

    def __init__(self, reply: Reply, index: int, choice: Choice) -> None:
        self.state = RequestState(choice.order, self, keys=choice.block_keys)
        self.index = index
        self.tokens = 0
        self.reasoning_tokens = 0
        self.unread: Delta | None = None
        # On the monotonic clock, and 0 until there is a token.
        self.first_token_s = self.last_token_s = 0.0
        self.queue_s = 0.0
        self._gaps = reply.counts.inter_token
        self._reply = reply
        self._choice = choice
        self._stop_tokens = tuple(choice.order.sampling.stop_token_ids)
        self._min_tokens = choice.order.sampling.min_tokens
        self._chars = 0

    def on_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        reply, choice, delta = self._reply, self._choice, self._delta()
        now_s = monotonic()
        if self.last_token_s:
            # `Histogram.observe`, without a call for each token.
            gaps, gap_s = self._gaps, now_s - self.last_token_s
            gaps.counts[bisect_left(BOUNDS_S, gap_s)] += 1
            gaps.sum_s += gap_s
        else:
            self._note_first_token(now_s)
        self.last_token_s = now_s
        if choice.silent:
            return
        self.tokens += 1
        reply.tenant_usage.completion_tokens += 1
        if token in self._stop_tokens:
            return
        text = choice.detokenizer.push(token)
        if logprobs is not None:
            delta.scores.append(Scored.of(token, self._chars, logprobs))
            self._chars += len(text)
        stopped = False
        if choice.stops is not None and self.tokens > self._min_tokens:
            text = choice.stops.push(text)
            stopped = choice.stops.matched
        if (parser := choice.parser) is None:
            delta.text += text
        else:
            was_thinking = parser.thinking
            parser.push(text, delta.parts)
            self.reasoning_tokens += was_thinking or parser.thinking
            stopped = stopped or parser.complete
        reply.unread_tokens += 1
        if stopped:
            reply.dispatcher.cancel(self.state)
            self._finish("", "stop")
        elif reply.max_unread_tokens is not None and reply.unread_tokens > reply.max_unread_tokens:
            reply.dispatcher.cancel(self.state)
            message = f"the client fell more than {reply.max_unread_tokens} tokens behind"
            reply.fail(RequestError(message, status=408, code="slow_client"))

    def on_finish(self, reason: FinishReason) -> None:
        text = self._choice.detokenizer.flush()
        if (stops := self._choice.stops) is not None:
            text = stops.push(text) + stops.flush()
            reason = "stop" if stops.matched else reason
        self._finish(text, "length" if self._choice.silent else reason)

    def on_error(self, error: RequestError) -> None:
        self._reply.fail(error)

    def _note_first_token(self, now_s: float) -> None:
        reply, trace = self._reply, self.state.trace
        self.first_token_s = now_s
        # Whatever was not work was waiting, here or on the worker.
        worked_s = (trace.prefill_ms + trace.transfer_ms) / 1e3
        self.queue_s = max(0, now_s - reply.started_s - worked_s)
        reply.counts.count_first_token(trace, now_s - reply.arrived_s, self.queue_s)

    def _finish(self, text: str, reason: FinishReason) -> None:
        delta, parser = self._delta(), self._choice.parser
        if parser is None:
            delta.text += text
        else:
            parser.push(text, delta.parts, last=True)
        # Only now, or a client would be told that a reply whose parser raised had finished.
        has_calls = parser is not None and parser.calls
        delta.finish_reason = "tool_calls" if has_calls and reason == "stop" else reason
        self._reply.finish_choice()

    def _delta(self) -> Delta:
        if self.unread is None:
            self.unread = self._reply.new_delta(self.index)
        return self.unread
