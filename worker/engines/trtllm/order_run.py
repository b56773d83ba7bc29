"""The requests that an order makes of TensorRT-LLM."""

import asyncio
from typing import Any

from kvtransfer.errors import TransferError
from protocol.logs import log
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import FEATURE_LOGIT_BIAS, Ending, WorkOrder
from worker.engines.external.errors import one_line
from worker.engines.external.order_run import ExternalRun, OrderError
from worker.engines.external.report_buffer import ReportBuffer
from worker.engines.trtllm.hand_off_state import context_params, generation_params, state_of
from worker.engines.trtllm.rank import RankAccess
from worker.engines.trtllm.request import LibraryRequest
from worker.engines.trtllm.sampling import RequestPhase

# With these, a context-only request has left its KV for a reader.
_HELD_REASONS = ("length", "not_finished")


class OrderRun(ExternalRun):
    def __init__(
        self, order: WorkOrder, cached_tokens: int, access: RankAccess, report_buffer: ReportBuffer
    ) -> None:
        super().__init__(order, cached_tokens, report_buffer)
        self._access = access
        self._runtime = access.runtime
        self._exchange = access.exchange
        self._lark = ""
        self._drew_early_stop = False

    async def _prepare(self) -> None:
        if refusal := self._runtime.abilities.refusal(self.order):
            raise OrderError(Ending.REJECTED, refusal)
        if self._guided and self._runtime.grammars:
            self._lark = await self._runtime.grammars.translate(self.order.grammar)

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
        abilities = self._runtime.abilities
        can_send = abilities.sends_kv and abilities.can_transfer(self.order, len(self._tokens))
        if not can_send or (self._guided and self._generated):
            await self._compute(1)
            return b""
        params = context_params(self._runtime.library, self.order.order_id)
        request = await self._serve(
            RequestPhase(list(self._tokens), 1, self._generated, self._stops_are_banned, params)
        )
        if request.output.finish_reason not in _HELD_REASONS:
            return b""
        try:
            state = state_of(request.output.disaggregated_params)
        except TransferError as error:
            log.warning("the decode worker must compute a prompt again: %s", error)
            return b""
        if self._stopped:
            # The library knows only the main stop token when it decides to hold the KV.
            self._access.note_unread(self.order, state)
        return state

    async def _compute(self, max_tokens: int) -> None:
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

    async def _decode_from_ticket(self, ticket: Ticket) -> None:
        self._access.note_holder(ticket)
        phase = self._reading_phase(ticket)
        # Once the lease has ended, nothing but this read will free the holder's blocks.
        claiming = asyncio.create_task(self._claim(ticket, phase))
        try:
            request = await asyncio.shield(claiming)
        except asyncio.CancelledError:
            claiming.add_done_callback(self._abandon_claim)
            raise
        await self._access.receive(request)
        self._record_transfer(request, len(phase.inputs))
        await self._stream(request, phase)

    # ---- Receiving KV ----

    def _reading_phase(self, ticket: Ticket) -> RequestPhase:
        params = generation_params(self._runtime.library, ticket.engine_state)
        inputs, drawn = self._tokens[: ticket.tokens], self._tokens[ticket.tokens :]
        if drawn != params.first_gen_tokens:
            raise TransferError("the ticket's first token is not the request's")
        if not self._runtime.abilities.can_transfer(self.order, len(inputs)):
            raise TransferError("this worker cannot receive the KV of such a request")
        return RequestPhase(
            inputs, len(drawn) + self._tokens_left, self._generated, hand_off=params
        )

    async def _claim(self, ticket: Ticket, phase: RequestPhase) -> LibraryRequest:
        # The lease is ended first: asked for KV that is gone or was read before, the library can
        # stall every stream until its timeout. It guards the blocks itself while they are copied.
        peer = await self._exchange.pair(ticket)
        if not await peer.release(ticket.lease):
            raise TransferError("the lease has ended")
        return self._access.submit(self.order, phase, self._lark)

    def _abandon_claim(self, claiming: asyncio.Task[LibraryRequest]) -> None:
        if not claiming.cancelled() and claiming.exception() is None:
            self._access.abandon(claiming.result())

    def _record_transfer(self, request: LibraryRequest, tokens: int) -> None:
        copy_s = 0.0
        if (timing := request.timing) is not None and timing.kv_cache_size:
            copy_s = (timing.kv_cache_transfer_end - timing.kv_cache_transfer_start).total_seconds()
            if copy_s > 0:
                self._exchange.meter.record("nixl", timing.kv_cache_size, copy_s)
        self._note_transfer(tokens, max(copy_s, 0))

    # ---- Reading a request ----

    async def _serve(self, phase: RequestPhase) -> LibraryRequest:
        request = self._access.submit(self.order, phase, self._lark)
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
            raise OrderError.failed(one_line(error)) from None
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
        if token in self._stops and self._stops_are_banned and not phase.ban_stops:
            self._drew_early_stop = True
            return False
        if not self.started:
            queue_s = 0.0
            if not self._start.transferred_tokens and (timing := request.timing) is not None:
                queue_s = (timing.first_scheduled_time - timing.arrival_time).total_seconds()
            self._report_start(min(request.cached_tokens, len(phase.inputs) - 1), queue_s)
        self._report_token(token, logprobs)
        return not self._stopped and self._tokens_left > 0

    def _check_finish(self, request: LibraryRequest, phase: RequestPhase) -> None:
        """The library has ended a request that had no stop token."""
        stop_token_ids = self.order.sampling.stop_token_ids
        reason = request.output.finish_reason
        if reason == "stop" and stop_token_ids:
            # The C++ runtime leaves the main stop token out.
            self._take_token(stop_token_ids[0], None, request, phase)
        else:
            self._check_complete(len(phase.inputs) + phase.max_tokens, reason)
