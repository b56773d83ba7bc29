"""The streams on which a reader ends its leases with one holder."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from kvtransfer.errors import TransferError
from protocol.transfer_pb2 import LeaseName, LeaseState

# Each takes a task on the holder. A larger burst opens more, and closes them after it.
_MOST_IDLE_STREAMS = 4


class ReleaseStreams:
    """The streams stay open, because every KV transfer waits for a release, and a new gRPC
    call takes as long as the copy itself.

    A stream carries one release at a time, so none waits for another's round trip.
    """

    def __init__(self, open_stream: Callable[[], Any]) -> None:
        self._open_stream = open_stream
        self._idle: list[Any] = []
        self._is_closed = False

    async def release(self, lease: LeaseName) -> bool:
        """True if the lease held until now. It has no deadline, but may be cancelled."""
        if self._idle:
            # It may have ended while idle. Asking twice is safe: at worst the answer is no.
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError, TransferError):
                return await self._ask(self._idle.pop(), lease)
        return await self._ask(self._open_stream(), lease)

    def close(self) -> None:
        """A stream with a release under way ends once that is answered."""
        self._is_closed = True
        while self._idle:
            self._idle.pop().cancel()

    async def _ask(self, stream: Any, lease: LeaseName) -> bool:
        try:
            await stream.write(lease)
            if not isinstance(state := await stream.read(), LeaseState):
                raise TransferError(
                    "the other worker did not confirm that the KV stayed valid during the transfer"
                )
        except BaseException:
            stream.cancel()
            raise
        if self._is_closed or len(self._idle) == _MOST_IDLE_STREAMS:
            stream.cancel()
        else:
            self._idle.append(stream)
        return state.held
