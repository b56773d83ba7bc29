"""The requests that an order makes of vLLM."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from kvtransfer.errors import TransferError
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import Ending, WorkOrder
from worker.engines.external.hand_off_state import encode_state
from worker.engines.external.order_run import ExternalRun, OrderError, transfer_deadline
from worker.engines.external.report_buffer import ReportBuffer
from worker.engines.external.sampling import token_logprobs
from worker.engines.vllm.claims import Claims
from worker.engines.vllm.hand_off_state import (
    GRAMMAR_BROKEN,
    REPLY_TOKENS,
    prefill_request_id,
    reading_params,
)
from worker.engines.vllm.runtime import VllmRuntime
from worker.engines.vllm.sampling import refusal, sampling_args

# vLLM's `RequestOutput`s, one for each step.
Outputs = AsyncGenerator[Any, None]


class VllmOrderRun(ExternalRun):
    def __init__(
        self,
        order: WorkOrder,
        cached_tokens: int,
        runtime: VllmRuntime,
        claims: Claims,
        report_buffer: ReportBuffer,
    ) -> None:
        super().__init__(order, cached_tokens, report_buffer)
        self._runtime = runtime
        self._claims = claims
        self._grammar = ""

    async def _prepare(self) -> None:
        if reason := refusal(self.order.sampling):
            raise OrderError(Ending.REJECTED, reason)
        if self._guided and self._runtime.grammars:
            if self._generated and not self._runtime.transfers_kv:
                raise OrderError(Ending.FAILED, "this worker cannot resume a guided reply")
            self._grammar = await self._runtime.grammars.translate(self.order.grammar)

    async def _prefill(self) -> bytes:
        if self._runtime.transfers_kv:
            request_id = prefill_request_id(self.order.order_id)
            async with self._request(request_id, 1, {"do_remote_decode": True}) as outputs:
                output = await anext(outputs)
                await anext(outputs, None)
            state = output.kv_transfer_params or {}
            # For a few models, vLLM leaves the prompt's last tokens to the reader. The token that
            # it then draws does not follow the whole prompt.
            if state.get("remote_num_tokens", 0) >= self.given_tokens:
                self._take(output)
                return encode_state(state | {"remote_num_tokens": self.given_tokens})
        await self._compute(1)
        return b""

    async def _compute(self, max_tokens: int) -> None:
        async with self._request(f"{self.order.order_id:x}", max_tokens, {}) as outputs:
            await self._take_all(outputs, self.length + max_tokens)

    async def _decode_from_ticket(self, ticket: Ticket) -> None:
        if not self._runtime.transfers_kv:
            return
        params = reading_params(ticket.engine_state)
        request_id, length = f"{self.order.order_id:x}d", self.length + self._tokens_left
        claim = self._claims.open(ticket)
        try:
            await claim.granted()
            async with self._request(request_id, self._tokens_left, params) as outputs:
                first = await self._receive(outputs)
                if not await claim.confirm():
                    await outputs.aclose()
                    await self._runtime.drop_cached_kv()
                    raise TransferError("the lease ended before the transfer finished")
                if self.cached_tokens < ticket.tokens:
                    self._note_transfer(ticket.tokens, self._claims.latest_copy_s)
                self._take(first)
                await self._take_all(outputs, length)
        finally:
            claim.abandon()

    async def _receive(self, outputs: Outputs) -> Any:
        """The first output of a request that reads another worker's KV. Raises TransferError."""
        async with transfer_deadline(self._claims.timeout_s):
            first = await anext(outputs)
        if first.outputs[0].finish_reason == "error":
            raise TransferError("vLLM could not read it, and its log says why")
        return first

    @asynccontextmanager
    async def _request(
        self, request_id: str, max_tokens: int, transfer_params: dict[str, Any]
    ) -> AsyncIterator[Outputs]:
        """A request that goes on from the tokens so far. Leaving the block aborts it."""
        runtime, generated = self._runtime, self._generated
        args = sampling_args(
            self.order, generated, max_tokens, draws_by_position=runtime.draws_by_position
        )
        if self._grammar and generated:
            transfer_params = transfer_params | {REPLY_TOKENS: generated}
        if transfer_params:
            args.setdefault("extra_args", {})["kv_transfer_params"] = transfer_params
        try:
            outputs = runtime.generate(request_id, self.order, self._tokens[:], args, self._grammar)
            async with aclosing(outputs):
                yield outputs
        except runtime.library.request_errors as error:
            raise OrderError.refused(error) from None
        except runtime.library.EngineGenerateError as error:
            if runtime.is_dead:
                raise
            raise OrderError.failed(type(error.__cause__).__name__) from None

    async def _take_all(self, outputs: Outputs, length: int) -> None:
        """Until a stop token, or until the order has `length` tokens."""
        output = None
        async for output in outputs:
            self._take(output)
        self._check_complete(length, output and output.outputs[0].finish_reason)

    def _take(self, output: Any) -> None:
        if output.kv_transfer_params and GRAMMAR_BROKEN in output.kv_transfer_params:
            raise OrderError(Ending.FAILED, "the reply so far does not fit its grammar")
        completion = output.outputs[0]
        if completion.token_ids and not self.started:
            self._begin(output)
        logprobs = completion.logprobs
        for position, token in enumerate(completion.token_ids):
            self._report_token(token, logprobs[position] if logprobs else None)

    def _begin(self, output: Any) -> None:
        sampling = self.order.sampling
        if output.prompt_logprobs:
            self._start.prompt_logprobs.extend(
                token_logprobs(entry, token, sampling)
                for token, entry in zip(self._tokens[1:], output.prompt_logprobs[1:], strict=True)
            )
        timing = output.metrics
        queue_s = timing.scheduled_ts - timing.queued_ts if timing else 0.0
        self._report_start(min(output.num_cached_tokens or 0, self.length - 1), queue_s)
