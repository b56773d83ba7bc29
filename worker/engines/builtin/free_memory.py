"""Waits for the GPU memory of a worker that has just died, before its replacement sizes a pool."""

import time
from collections.abc import Callable

from protocol.logs import log
from worker.engines.builtin.sizing import GIB, Footprint

# Long enough for a frozen peer, which still maps the dead worker's pool, to be killed as well.
WAIT_S = 30.0
_POLL_S = 0.25
# The worker's own CUDA context exists already, and so is not among the free bytes.
_CONTEXT_BYTES = GIB
# A loss this small is a display or the like, which will not go away, and not a dead worker's pool.
_TOLERATED_POOL_SHARE = 0.1


def wait_for_share(
    footprint: Footprint,
    share_bytes: int,
    free_bytes: Callable[[], int],
    sleep: Callable[[float], None] = time.sleep,
) -> int:
    """The bytes that the worker may use: its share of the GPU, or what is free after `WAIT_S`."""
    if share_bytes < footprint.least_bytes:
        return share_bytes
    wanted_bytes = share_bytes if footprint.pool_grows else footprint.least_bytes
    pool_bytes = footprint.pool_blocks(share_bytes) * footprint.block_bytes
    tolerated_bytes = _CONTEXT_BYTES + _TOLERATED_POOL_SHARE * pool_bytes
    enough_bytes = max(footprint.least_bytes, wanted_bytes - tolerated_bytes)
    now_bytes = free_bytes()
    if now_bytes < enough_bytes:
        log.info(
            "%s. Waiting up to %g s, in case a worker that stopped is still releasing it.",
            *(_describe(now_bytes, wanted_bytes), WAIT_S),
        )
    for _ in range(round(WAIT_S / _POLL_S)):
        if now_bytes >= wanted_bytes:
            break
        sleep(_POLL_S)
        before_bytes, now_bytes = now_bytes, free_bytes()
        if enough_bytes <= now_bytes <= before_bytes:
            break
    if footprint.least_bytes <= now_bytes < enough_bytes:
        log.warning(
            "%s, so its KV cache will be smaller. Run nvidia-smi to see what holds the rest.",
            _describe(now_bytes, wanted_bytes),
        )
    return min(now_bytes, share_bytes)


def _describe(free_bytes: int, wanted_bytes: int) -> str:
    return (
        f"This worker expects {wanted_bytes / GIB:.1f} GiB of GPU memory "
        f"and only {free_bytes / GIB:.1f} GiB is free"
    )
