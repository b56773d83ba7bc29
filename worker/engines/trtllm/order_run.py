"""One order's way through the library: which requests it takes, and what is reported of them."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange, parse_ticket
from protocol.logs import log
from protocol.tokens import order_tokens
from protocol.worker_pb2 import FEATURE_LOGIT_BIAS, Ending, OrderStart, WorkOrder
from worker.engines.external.errors import one_line
from worker.engines.external.report_buffer import ReportBuffer
from worker.engines.trtllm.hand_off_state import context_params, encode_state, generation_params
from worker.engines.trtllm.llm_args import hold_s
from worker.engines.trtllm.request import LibraryRequest
from worker.engines.trtllm.runtime import Runtime
from worker.engines.trtllm.sampling import RequestPhase, token_logprobs

# Takes an order's id, the tokens that its KV covers and the library's state; returns a ticket.
Offer = Callable[[int, int, bytes], bytes]


class OrderError(Exception):
    """Ends one order. Any other exception means that the library has failed."""

    def __init__(self, reason: Ending.Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class OrderRun:
    def __init__(
        self,
        order: WorkOrder,
        cached_tokens: int,
        runtime: Runtime,
        exchange: Exchange,
        report_buffer: ReportBuffer,
    ) -> None:
        """`cached_tokens` is an estimate: the library tells late, and never for a transfer."""
        self.order = order
        self.cached_tokens = cached_tokens
        self.awaits_kv = bool(order.ticket)
        self.computed_prompt_tokens = 0
        self._runtime = runtime
        self._exchange = exchange
        self._report_buffer = report_buffer
        self._tokens = order_tokens(order).tolist()
        self.given_tokens = len(self._tokens)
        self._stops = frozenset(order.sampling.stop_token_ids)
        self._guided = order.HasField("grammar")
        self._start = OrderStart(order_id=order.order_id)
        self._submitted_s = time.monotonic()
        self._stopped = False
        self._drew_early_stop = False

    @property
    def started(self) -> bool:
        return len(self._tokens) > self.given_tokens

    @property
    def length(self) -> int:
        return len(self._tokens)

    async def run(self, offer: Offer) -> Ending:
        """Reports the order's start and tokens, and returns its ending. Cancel it to stop."""
        ending = Ending(order_id=self.order.order_id)
        try:
            if refusal := self._runtime.abilities.refusal(self.order):
                raise OrderError(Ending.REJECTED, refusal)
            if self.order.prefill_only and self._tokens_left > 1:
                state = await self._prefill()
                if not self._stopped:
                    ending.reason = Ending.HANDED_OFF
                    ending.ticket = offer(self.order.order_id, self.given_tokens, state)
                    return ending
            elif self.order.ticket:
                await self._decode_from_ticket()
            while self._tokens_left and not self._stopped:
                await self._compute(self._tokens_left)
            ending.reason = Ending.STOP if self._stopped else Ending.LENGTH
        except OrderError as error:
            ending.reason, ending.detail = error.reason, str(error)
        return ending

    @property
    def _generated(self) -> int:
        return len(self._tokens) - self.order.prompt_tokens

    @property
    def _tokens_left(self) -> int:
        return self.order.sampling.max_tokens - self._generated

    @property
    def _stops_are_banned(self) -> bool:
        """A grammar decides for itself when it is complete."""
        return (
            self._generated < self.order.sampling.min_tokens
            and not self._guided
            and FEATURE_LOGIT_BIAS in self._runtime.abilities.features
        )

    # ---- The three kinds of request ----

    async def _prefill(self) -> bytes:
        """Draw one token. Returns the state that leads to its KV; empty if none is sent."""
        abilities = self._runtime.abilities
        can_send = abilities.sends_kv and abilities.can_transfer(self.order, len(self._tokens))
        if not can_send or (self._guided and self._generated):
            await self._compute(1)
            return b""
        params = context_params(self._runtime.library, self.order.order_id)
        request = await self._serve(
            RequestPhase(list(self._tokens), 1, self._generated, self._stops_are_banned, params)
        )
        try:
            return b"" if self._stopped else encode_state(request.output.disaggregated_params)
        except TransferError as error:
            log.warning("the decode worker must compute a prompt again: %s", error)
            return b""

    async def _compute(self, max_tokens: int) -> None:
        """Go on from the tokens so far, with this worker's own KV."""
        self.awaits_kv = False
        if self._guided:
            # A grammar starts with its request, so the reply so far must be drawn again.
            prompt = self._tokens[: self.order.prompt_tokens]
            await self._serve(RequestPhase(prompt, self._generated + max_tokens, drawn_before=0))
            return
        # The library's min_tokens holds back the main stop token at best. A bias bans them all,
        # but for the whole of a request, so it is used only where it must be.
        ban_stops = self._stops_are_banned and (self._drew_early_stop or max_tokens == 1)
        if ban_stops:
            max_tokens = min(max_tokens, self.order.sampling.min_tokens - self._generated)
        await self._serve(RequestPhase(list(self._tokens), max_tokens, self._generated, ban_stops))

    async def _decode_from_ticket(self) -> None:
        """Returns with no token if the KV transfer fails."""
        try:
            if (phase := await self._claim_ticket()) is None:
                return
            request = await self._receive(phase)
        except TransferError as error:
            log.warning("KV transfer failed, so the prompt is computed again: %s", error)
            self._start.transfer_failed = True
            return
        self._record_transfer(request, len(phase.inputs))
        await self._stream(request, phase)

    # ---- Receiving KV ----

    async def _claim_ticket(self) -> RequestPhase | None:
        ticket = parse_ticket(self.order.ticket)
        if not ticket.engine_state:
            return None
        params = generation_params(self._runtime.library, ticket.engine_state)
        inputs, drawn = self._tokens[: ticket.tokens], self._tokens[ticket.tokens :]
        if len(inputs) < self.order.prompt_tokens or not drawn or drawn != params.first_gen_tokens:
            raise TransferError("the ticket's KV does not match the request's tokens")
        if not self._runtime.abilities.can_transfer(self.order, len(inputs)):
            raise TransferError("the prompt exceeds this worker's max_tokens_in_buffer")
        # The lease is ended first: asked for KV that is gone or was read before, the library can
        # stall every stream until its timeout. It guards the blocks itself while they are copied.
        peer = await self._exchange.pair(ticket)
        if not await peer.release(ticket.lease):
            raise TransferError("the lease has ended")
        return RequestPhase(
            inputs, len(drawn) + self._tokens_left, self._generated, hand_off=params
        )

    async def _receive(self, phase: RequestPhase) -> LibraryRequest:
        settings = self._exchange.settings
        request = self._submit(phase)
        try:
            async with asyncio.timeout(settings.timeout_s):
                await request.begun()
        except BaseException as error:
            request.abort_once_begun(latest_s=hold_s(settings))
            if isinstance(error, TimeoutError):
                raise TransferError(
                    f"the transfer timed out after {settings.timeout_s:g} s"
                ) from None
            if isinstance(error, self._runtime.library.api.RequestError):
                raise TransferError(one_line(error)) from None
            raise
        return request

    def _record_transfer(self, request: LibraryRequest, tokens: int) -> None:
        start = self._start
        # The library counts transferred tokens as cached.
        start.cached_tokens = min(self.cached_tokens, tokens - 1)
        start.transferred_tokens = tokens - start.cached_tokens
        start.transport = "nixl"
        start.transfer_ms = self._elapsed_ms()
        if (timing := request.timing) is not None and timing.kv_cache_size:
            copy_s = (timing.kv_cache_transfer_end - timing.kv_cache_transfer_start).total_seconds()
            if copy_s > 0:
                self._exchange.meter.record("nixl", timing.kv_cache_size, copy_s)
                start.queue_ms = max(start.transfer_ms - copy_s * 1000, 0)
                start.transfer_ms = copy_s * 1000
        start.copy_ms = start.transfer_ms

    # ---- Reading a request ----

    def _submit(self, phase: RequestPhase) -> LibraryRequest:
        try:
            return LibraryRequest(self._runtime.generate(self.order, phase))
        except (ValueError, self._runtime.library.api.RequestError) as error:
            raise OrderError(Ending.REJECTED, f"the engine refused: {one_line(error)}") from None

    async def _serve(self, phase: RequestPhase) -> LibraryRequest:
        request = self._submit(phase)
        await self._stream(request, phase)
        return request

    async def _stream(self, request: LibraryRequest, phase: RequestPhase) -> None:
        # The first token of a hand-off comes again, as does the reply so far under a grammar.
        repeats = self._tokens[len(phase.inputs) :][::-1]
        try:
            await request.begun()
            while self._take_tokens(request, phase, repeats):
                if request.finished:
                    self._check_finish(request, phase)
                    return
                await request.advance()
        except self._runtime.library.api.RequestError as error:
            if self._guided and not self.started:
                # Its message may quote the schema, so it is not logged.
                raise OrderError(Ending.REJECTED, "response_format cannot be compiled") from None
            log.warning("TensorRT-LLM failed a request: %s", one_line(error))
            raise OrderError(Ending.FAILED, "the engine failed the request") from None
        finally:
            request.abort()

    def _take_tokens(
        self, request: LibraryRequest, phase: RequestPhase, repeats: list[int]
    ) -> bool:
        """False once no more is wanted of this request."""
        for token, logprobs in request.take_tokens():
            if repeats:
                if token != repeats.pop():
                    raise OrderError(Ending.FAILED, "the reply so far could not be continued")
            elif not self._take_token(token, logprobs, request, phase):
                return False
        return True

    def _take_token(
        self, token: int, logprobs: Any, request: LibraryRequest, phase: RequestPhase
    ) -> bool:
        # The finish reason will not do: on a request's last token, "length" hides a stop token.
        stops = token in self._stops
        if stops and self._stops_are_banned and not phase.ban_stops:
            self._drew_early_stop = True
            return False
        report = self._report_buffer.report()
        if not self.started:
            report.starts.append(self._complete_start(request, phase))
        sampling = self.order.sampling
        scored = token_logprobs(logprobs, token, sampling) if logprobs else None
        report.tokens.append((self.order.order_id, token, scored))
        self._tokens.append(token)
        self._stopped = stops
        return not stops and self._tokens_left > 0

    def _check_finish(self, request: LibraryRequest, phase: RequestPhase) -> None:
        """The library has ended a request that had no stop token."""
        stop_token_ids = self.order.sampling.stop_token_ids
        reason = request.output.finish_reason
        if reason == "stop" and stop_token_ids:
            # The C++ runtime leaves the main stop token out.
            self._take_token(stop_token_ids[0], None, request, phase)
        elif len(self._tokens) < len(phase.inputs) + phase.max_tokens:
            raise OrderError(Ending.FAILED, f"the engine ended the request early ({reason})")

    def _complete_start(self, request: LibraryRequest, phase: RequestPhase) -> OrderStart:
        start = self._start
        if not start.transferred_tokens:
            start.cached_tokens = min(request.cached_tokens, len(phase.inputs) - 1)
            self.computed_prompt_tokens = max(self.order.prompt_tokens - start.cached_tokens, 0)
            if (timing := request.timing) is not None:
                queue_s = (timing.first_scheduled_time - timing.arrival_time).total_seconds()
                start.queue_ms = min(max(queue_s * 1000, 0), self._elapsed_ms())
        start.prefill_ms = max(self._elapsed_ms() - start.queue_ms - start.transfer_ms, 0)
        return start

    def _elapsed_ms(self) -> float:
        return (time.monotonic() - self._submitted_s) * 1000
