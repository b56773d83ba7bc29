"""What an order's run needs of its worker: one rank of the library, and the other workers."""

from collections.abc import Callable
from dataclasses import dataclass

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import WorkOrder
from worker.engines.external.errors import one_line
from worker.engines.external.order_run import OrderError, transfer_deadline
from worker.engines.trtllm.llm_args import hold_s
from worker.engines.trtllm.request import LibraryRequest
from worker.engines.trtllm.runtime import Runtime
from worker.engines.trtllm.sampling import RequestPhase


@dataclass(frozen=True)
class RankAccess:
    runtime: Runtime
    rank: int | None
    exchange: Exchange
    # Takes each ticket that an order brings.
    note_holder: Callable[[Ticket], None]
    # Takes an order and the library's state, when KV is held that no ticket leads to.
    note_unread: Callable[[WorkOrder, bytes], None]

    def submit(self, order: WorkOrder, phase: RequestPhase, lark: str = "") -> LibraryRequest:
        """Raises OrderError if the library refuses this one request."""
        try:
            return LibraryRequest(self.runtime.generate(order, phase, self.rank, lark))
        except self.runtime.library.request_errors as error:
            raise OrderError.refused(error) from None

    async def receive(self, request: LibraryRequest) -> None:
        """Waits until a generation-only request has its KV. Raises TransferError."""
        try:
            async with transfer_deadline(self.exchange.settings.timeout_s):
                await request.begun()
        except BaseException as error:
            self.abandon(request)
            if isinstance(error, self.runtime.library.api.RequestError):
                raise TransferError(one_line(error)) from None
            raise

    def abandon(self, request: LibraryRequest) -> None:
        """Lets a generation-only request read its KV, which frees the holder's, then aborts it."""
        request.abort_once_begun(latest_s=hold_s(self.exchange.settings))
