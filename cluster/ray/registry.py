"""Service discovery through Ray's key-value store.

Serve's own channels are not enough. Its custom metrics are single numbers that go one way, by
default every 10 s. A broadcast to replicas fails as a whole if one replica is frozen, and Ray 2.55
has no broadcast. The store also stays reachable while Serve's controller restarts.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError

from cluster.ray.compat import KeyValueStore
from protocol.registry import POST_INTERVAL_S, Notice, Roster

_TIMEOUT_S = 2
_LAPSE_S = 6 * POST_INTERVAL_S
# Each write begins with a new random stamp, so readers can tell that a replica is alive without
# sharing its clock.
_STAMP_BYTES = 8


@contextmanager
def _raising_connection_error() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise ConnectionError(f"cannot reach Ray's key-value store: {error}") from None


class RayRegistry:
    def __init__(
        self, app_name: str, store: Any = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._store = KeyValueStore(f"baton/{app_name}".encode(), _TIMEOUT_S, store)
        self._clock = clock
        # For each entry, its stamp and when that was first seen.
        self._seen: dict[Roster, dict[bytes, tuple[bytes, float]]] = {}

    @_raising_connection_error()
    def post(self, roster: Roster, name: str, entry: bytes) -> None:
        stamp = secrets.token_bytes(_STAMP_BYTES)
        self._store.put(f"{roster}/{name}".encode(), stamp + entry)

    @_raising_connection_error()
    def withdraw(self, roster: Roster, name: str) -> None:
        self._store.delete(f"{roster}/{name}".encode())

    @_raising_connection_error()
    def entries(self, roster: Roster) -> list[bytes]:
        found = self._store.with_prefix(f"{roster}/".encode())
        now_s, before = self._clock(), self._seen.get(roster, {})
        seen, entries = {}, []
        for key, value in sorted(found.items()):
            stamp, since_s = before.get(key, (b"", now_s))
            if stamp != value[:_STAMP_BYTES]:
                stamp, since_s = value[:_STAMP_BYTES], now_s
            if now_s - since_s > _LAPSE_S:
                # A replica that was only delayed will write its entry again.
                self._store.delete(key)
            else:
                seen[key] = stamp, since_s
                entries.append(value[_STAMP_BYTES:])
        self._seen[roster] = seen
        return entries

    @_raising_connection_error()
    def pin(self, notice: Notice, text: bytes) -> None:
        self._store.put(notice.encode(), text)

    @_raising_connection_error()
    def notice(self, notice: Notice) -> bytes | None:
        return self._store.get(notice.encode())
