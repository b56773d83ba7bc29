"""Asks a cluster to drain a worker, and follows the worker until it has been replaced."""

import time
from urllib.parse import quote

from cluster.console import say
from cluster.tools.status.source import Json, Source
from protocol.errors import SetupError

_POLL_S = 0.5


def drain_worker(source: Source, worker_id: str, wait_s: float, *, force: bool = False) -> None:
    """Raises SetupError if the cluster refuses, or if the replacement is not ready in time."""
    path = f"cluster/workers/{quote(worker_id, safe='')}/drain"
    pool_name = source.call("POST", f"{path}?force=true" if force else path, "pool")["pool"]
    say(f"Draining {worker_id}. It takes no new requests, and its streams are moving away.")
    if not wait_s:
        return
    deadline_s, has_left = time.monotonic() + wait_s, False
    while True:
        cluster = source.call("GET", "cluster", "pools")
        pool: Json = next((each for each in cluster["pools"] if each["name"] == pool_name), {})
        if not has_left and all(each["id"] != worker_id for each in cluster["workers"]):
            has_left = True
            say(f"{worker_id} has stopped. Waiting for its replacement.")
        if has_left and pool.get("ready_workers", 0) >= (pool.get("wanted_replicas") or 0):
            say(f"Pool {pool_name} is at full strength again.")
            return
        if time.monotonic() > deadline_s:
            waiting = "has no replacement" if has_left else "is still running"
            cause = pool.get("problem") or "follow it with `baton status --watch`"
            raise SetupError(f"after {wait_s:g} s, {worker_id} {waiting}: {cause}")
        time.sleep(_POLL_S)
