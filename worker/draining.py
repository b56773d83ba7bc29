"""Drains a worker, so that it can stop without failing any request."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from protocol.logs import log
from protocol.worker_pb2 import Load
from worker.engines.interface import HandoverEngine
from worker.worker import Worker

# Most replies end within this, and need no move.
FINISH_S = 10
# For streams that have nowhere to go.
DRAIN_TIMEOUT_S = 600
# A moved stream's new worker comes for its KV just after its order here has ended.
_LINGER_S = 1
_POLL_S = 0.1
# This many peers have ample room for one worker's cache, and each costs a connection.
_MOST_PEERS = 16

# Returns the addresses of the model's workers.
FindPeers = Callable[[], Awaitable[Sequence[str]]]


async def drain(
    worker: Worker, finish_s: float = FINISH_S, find_peers: FindPeers | None = None
) -> None:
    """Returns once no order and no lease is left, or after DRAIN_TIMEOUT_S.

    Routers move the streams that have not ended within `finish_s`. With `find_peers`, the worker
    then hands over its cached prefixes, those of its last requests included.
    """
    engine = worker.engine if isinstance(worker.engine, HandoverEngine) else None
    if engine:
        engine.stop_adopting()
    if await _finish_orders(worker, finish_s) and engine and find_peers:
        await _hand_over(worker, engine, find_peers)


async def _hand_over(worker: Worker, engine: HandoverEngine, find_peers: FindPeers) -> None:
    hello = worker.hello
    try:
        addresses = [each for each in await find_peers() if each != hello.address]
    except ConnectionError as error:
        log.info("worker %s hands over no cached prefixes: %s", hello.worker_id, error)
        return
    # Workers that stop together choose different peers.
    chosen = random.Random(hello.worker_id).sample(addresses, min(len(addresses), _MOST_PEERS))
    if blocks := await engine.hand_over(chosen):
        tokens = blocks * hello.layout.block_tokens
        log.info("worker %s handed %d cached tokens to its peers", hello.worker_id, tokens)


async def _finish_orders(worker: Worker, finish_s: float) -> bool:
    for state, limit_s in ((Load.DRAINING, finish_s), (Load.LEAVING, DRAIN_TIMEOUT_S - finish_s)):
        worker.announce(state)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await _until_quiet(worker)
                return True
    log.warning(
        "worker %s reached the drain timeout, and stops with requests or KV transfers unfinished",
        worker.hello.worker_id,
    )
    return False


async def _until_quiet(worker: Worker) -> None:
    quiet_s = 0.0
    while quiet_s < _LINGER_S:
        await asyncio.sleep(_POLL_S)
        load = worker.load()
        quiet_s = 0 if load.active_requests or load.leases else quiet_s + _POLL_S
