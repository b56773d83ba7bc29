"""How a running replica learns of the settings that change without a restart.

They are pinned in the registry, where each replica looks twice a second. Serve's own way, a new
`user_config`, takes each replica out of service in turn, and waits while an old router drains.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import msgspec
from xxhash import xxh3_64_hexdigest

from protocol.errors import SetupError
from protocol.logs import log
from protocol.registry import Notice, Registry, keep_registered

# Holds the version of the replica's deployment, if Baton's hook in Serve's controller is in use.
VERSION_VARIABLE = "BATON_DEPLOYMENT_VERSION"
# The `adapters` notice: each pool's adapters, by the version of the pool's deployment. A worker
# that is about to be replaced, perhaps by one with another model, finds nothing for itself there.
PoolAdapters = dict[str, dict[str, str]]
_POLL_S = 0.5
# A refusal may have a cause that passes, such as a download that failed.
_RETRY_S = 30


class Applied(msgspec.Struct):
    """A replica's entry on the `applied` roster."""

    replica: str
    notice: Notice
    # Of the latest text that the replica has applied or refused.
    digest: str = ""
    refusal: str = ""


def notice_digest(text: bytes | None) -> str:
    return xxh3_64_hexdigest(text) if text else ""


def read_applied(registry: Registry) -> list[Applied]:
    return [msgspec.json.decode(each, type=Applied) for each in registry.entries("applied")]


async def follow(
    registry: Registry, notice: Notice, replica: str, apply: Callable[[bytes], Awaitable[None]]
) -> None:
    """Calls `apply` with each new text of the notice, until this task is cancelled.

    `apply` refuses a text by raising SetupError, and must then have changed nothing.
    """
    applied, retry_at_s = Applied(replica, notice), 0.0
    entry = partial(msgspec.json.encode, applied)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_registered(registry, "applied", replica, entry))
        while True:
            try:
                text = await asyncio.to_thread(registry.notice, notice)
            except ConnectionError as error:
                log.debug("%s", error)
                text = None
            is_due = applied.refusal and time.monotonic() > retry_at_s
            if text and (is_due or notice_digest(text) != applied.digest):
                refusal = await _refusal(apply, text)
                if refusal and refusal != applied.refusal:
                    log.warning("%s keeps its running %s, because %s", replica, notice, refusal)
                applied.digest, applied.refusal = notice_digest(text), refusal
                retry_at_s = time.monotonic() + _RETRY_S
                # At once, since `baton serve` holds the next change back until it has heard.
                with suppress(ConnectionError):
                    await asyncio.to_thread(registry.post, "applied", replica, entry())
            await asyncio.sleep(_POLL_S)


async def _refusal(apply: Callable[[bytes], Awaitable[None]], text: bytes) -> str:
    try:
        await apply(text)
    except SetupError as error:
        return str(error)
    except Exception as error:  # a later text must still be applied
        log.exception("new settings could not be applied")
        return repr(error)
    return ""
