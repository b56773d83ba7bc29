"""Drains a worker, so that it can stop without failing any request."""

import asyncio
from contextlib import suppress

from protocol.logs import log
from protocol.worker_pb2 import Load
from worker.worker import Worker

# Most replies end within this, and need no move.
FINISH_S = 10
# For streams that have nowhere to go.
DRAIN_TIMEOUT_S = 600
# A moved stream's new worker comes for its KV just after its order here has ended.
_LINGER_S = 1
_POLL_S = 0.1


async def drain(worker: Worker, finish_s: float = FINISH_S) -> None:
    """Returns once no order and no lease is left, or after DRAIN_TIMEOUT_S.

    Routers move the streams that have not ended within `finish_s`.
    """
    for state, limit_s in ((Load.DRAINING, finish_s), (Load.LEAVING, DRAIN_TIMEOUT_S - finish_s)):
        worker.announce(state)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await _until_quiet(worker)
                return
    log.warning(
        "worker %s reached the drain timeout, and stops with requests or KV transfers unfinished",
        worker.hello.worker_id,
    )


async def _until_quiet(worker: Worker) -> None:
    quiet_s = 0.0
    while quiet_s < _LINGER_S:
        await asyncio.sleep(_POLL_S)
        load = worker.load()
        quiet_s = 0 if load.active_requests or load.leases else quiet_s + _POLL_S
