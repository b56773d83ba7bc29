"""The stream on which a reader ends its leases with one holder."""

import asyncio
from collections.abc import Callable
from typing import Any

from kvtransfer.errors import TransferError
from protocol.transfer_pb2 import LeaseName, LeaseState


class ReleaseStream:
    """Kept open, as every hand-off waits for a release and a new call costs as much as a copy."""

    def __init__(self, open_call: Callable[[], Any]) -> None:
        self._open_call = open_call
        self._call: Any = None
        self._turn = asyncio.Lock()

    async def release(self, lease: LeaseName) -> bool:
        """True if the lease held until now. It has no deadline, but may be cancelled."""
        async with self._turn:
            if self._call is None or self._call.done():
                self._call = self._open_call()
            try:
                await self._call.write(lease)
                if not isinstance(state := await self._call.read(), LeaseState):
                    raise TransferError("the peer did not say whether the lease held")
            except BaseException:
                # Or a late answer would be taken for the next lease's.
                self._call.cancel()
                raise
            return state.held

    async def close(self) -> None:
        """After the releases that are under way."""
        async with self._turn:
            if self._call is not None:
                self._call.cancel()
