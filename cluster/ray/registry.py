"""The registry, in Ray's key-value store.

Serve's own channels will not do. Its custom metrics are single numbers that go one way, by default
every 10 s. A broadcast to replicas fails as a whole if one is frozen, and Ray 2.55 has none.
The store also stays in reach while Serve's controller restarts.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError
from ray.experimental import internal_kv

from protocol.registry import POST_INTERVAL_S, Notice, Roster

_TIMEOUT_S = 2
_LAPSE_S = 6 * POST_INTERVAL_S
# Each post begins with a new stamp, by which readers see life with no clock in common.
_STAMP_BYTES = 8


class RayRegistry:
    def __init__(
        self, app_name: str, store: Any = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._namespace = f"baton/{app_name}".encode()
        self._store = store or internal_kv.internal_kv_get_gcs_client()
        self._clock = clock
        # For each entry, its stamp and when that was first seen.
        self._seen: dict[Roster, dict[bytes, tuple[bytes, float]]] = {}

    def post(self, roster: Roster, name: str, entry: bytes) -> None:
        stamp = secrets.token_bytes(_STAMP_BYTES)
        self._call("put", f"{roster}/{name}".encode(), stamp + entry, True)

    def withdraw(self, roster: Roster, name: str) -> None:
        self._call("del", f"{roster}/{name}".encode(), False)

    def entries(self, roster: Roster) -> list[bytes]:
        keys = self._call("keys", f"{roster}/".encode())
        found = self._call("multi_get", keys) if keys else {}
        now_s, before = self._clock(), self._seen.get(roster, {})
        seen, entries = {}, []
        for key, value in sorted(found.items()):
            stamp, since_s = before.get(key, (b"", now_s))
            if stamp != value[:_STAMP_BYTES]:
                stamp, since_s = value[:_STAMP_BYTES], now_s
            if now_s - since_s > _LAPSE_S:
                # A replica that was only held up will post it again.
                self._call("del", key, False)
            else:
                seen[key] = stamp, since_s
                entries.append(value[_STAMP_BYTES:])
        self._seen[roster] = seen
        return entries

    def pin(self, notice: Notice, text: bytes) -> None:
        self._call("put", notice.encode(), text, True)

    def notice(self, notice: Notice) -> bytes | None:
        text: bytes | None = self._call("get", notice.encode())
        return text

    def _call(self, method: str, *arguments: object) -> Any:
        call = getattr(self._store, f"internal_kv_{method}")
        try:
            return call(*arguments, namespace=self._namespace, timeout=_TIMEOUT_S)
        except RayError as error:
            raise ConnectionError(f"Ray's store is out of reach: {error}") from None
