"""One of a request's choices: its work order, and how its tokens become text."""

from bisect import bisect_left
from time import monotonic
from typing import TYPE_CHECKING

from protocol.errors import RequestError
from protocol.worker_pb2 import TokenLogprobs, WorkOrder
from router.dispatch.request_state import FinishReason, RequestState
from router.generation.delta import Delta, Scored
from router.observability.metrics.histogram import BOUNDS_S
from router.text.detokenizer import Detokenizer
from router.text.reply_parser import ReplyParser
from router.text.stop_strings import StopStrings

if TYPE_CHECKING:
    from router.generation.generation import Generation


class Choice:
    """Text is made as tokens arrive, so a stop string stops the work however slow the client is."""

    def __init__(
        self,
        order: WorkOrder,
        block_keys: list[int],
        detokenizer: Detokenizer,
        stops: StopStrings | None,
        parser: ReplyParser | None,
        *,
        is_silent: bool,
    ) -> None:
        """A choice `is_silent` if the client wants only the prompt's log probabilities, which a
        worker computes on its way to a token."""
        self.order = order
        self.tokens = 0
        self.reasoning_tokens = 0
        self.unread: Delta | None = None
        # On the monotonic clock, and 0 until there is a token.
        self.first_token_s = self.last_token_s = 0.0
        self.queue_s = 0.0
        self._block_keys = block_keys
        self._detokenizer = detokenizer
        self._stops = stops
        self._parser = parser
        self._is_silent = is_silent
        self._stop_tokens = tuple(order.sampling.stop_token_ids)
        self._min_tokens = order.sampling.min_tokens
        self._chars = 0

    def attach(self, generation: "Generation", index: int) -> None:
        """Makes it the listener of a `RequestState` that the dispatcher can be given."""
        self.state = RequestState(self.order, self, keys=self._block_keys)
        self.index = index
        self._generation = generation
        self._gaps = generation.counts.inter_token

    def detach(self) -> None:
        """Breaks the reference cycles, or the prompt would stay until a full garbage collection."""
        del self.state, self._generation

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the choice, if one did."""
        return self._stops.match if self._stops else None

    def on_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        generation, delta = self._generation, self._delta()
        now_s = monotonic()
        if self.last_token_s:
            # `Histogram.observe`, without a call for each token.
            gaps, gap_s = self._gaps, now_s - self.last_token_s
            gaps.counts[bisect_left(BOUNDS_S, gap_s)] += 1
            gaps.sum_s += gap_s
        else:
            self._note_first_token(now_s)
        self.last_token_s = now_s
        if self._is_silent:
            return
        self.tokens += 1
        generation.tenant_usage.completion_tokens += 1
        if token in self._stop_tokens:
            return
        text = self._detokenizer.push(token)
        if logprobs is not None:
            delta.scores.append(Scored.of(token, self._chars, logprobs))
            self._chars += len(text)
        stopped = False
        if self._stops is not None and self.tokens > self._min_tokens:
            text = self._stops.push(text)
            stopped = self._stops.matched
        if (parser := self._parser) is None:
            delta.text += text
        else:
            was_thinking = parser.thinking
            parser.push(text, delta.parts)
            self.reasoning_tokens += was_thinking or parser.thinking
            stopped = stopped or parser.complete
        generation.unread_tokens += 1
        if stopped:
            generation.dispatcher.cancel(self.state)
            self._finish("", "stop")
        elif generation.unread_tokens > generation.max_unread_tokens:
            generation.dispatcher.cancel(self.state)
            message = f"the client fell more than {generation.max_unread_tokens} tokens behind"
            generation.fail(RequestError(message, status=408, code="slow_client"))

    def on_finish(self, reason: FinishReason) -> None:
        text = self._detokenizer.flush()
        if (stops := self._stops) is not None:
            text = stops.push(text) + stops.flush()
            reason = "stop" if stops.matched else reason
        self._finish(text, "length" if self._is_silent else reason)

    def on_error(self, error: RequestError) -> None:
        self._generation.fail(error)

    def _note_first_token(self, now_s: float) -> None:
        generation, trace = self._generation, self.state.trace
        self.first_token_s = now_s
        # Whatever was not work was waiting, here or on the worker.
        worked_s = (trace.prefill_ms + trace.transfer_ms) / 1e3
        self.queue_s = max(0, now_s - generation.started_s - worked_s)
        generation.counts.count_first_token(trace, now_s - generation.arrived_s, self.queue_s)

    def _finish(self, text: str, reason: FinishReason) -> None:
        delta, parser = self._delta(), self._parser
        if parser is None:
            delta.text += text
        else:
            is_stopped = self._stops is not None and self._stops.matched
            parser.push(text, delta.parts, last=True, cut=is_stopped or reason == "length")
            # An agent must not run a call whose arguments a stop string has cut short.
            if is_stopped and parser.has_unfinished_call():
                reason = "length"
        # Only now, or a client would be told that a reply whose parser raised had finished.
        has_calls = parser is not None and parser.calls
        delta.finish_reason = "tool_calls" if has_calls and reason == "stop" else reason
        self._generation.finish_choice()

    def _delta(self) -> Delta:
        if self.unread is None:
            self.unread = self._generation.new_delta(self.index)
        return self.unread
