"""The `tenants` section of the configuration file."""

from typing import Annotated

import msgspec

from protocol.settings import PositiveInt, Settings


class TenantSettings(Settings, frozen=True):
    name: str
    # Holds the key, or several with commas between them while one replaces another.
    api_key_env: str | None = None
    # The SHA-256 digest of a key, or of each of several keys. They work beside `api_key_env`.
    api_key_sha256: str | tuple[str, ...] = ()
    admin: bool = False
    # Tenants that name the same group share a prefix cache, so they can detect each other's
    # prompts.
    cache_group: str | None = None
    # For the whole cluster.
    tokens_per_minute: PositiveInt | None = None
    # For each router.
    max_concurrent_requests: PositiveInt | None = None
    # Higher goes first.
    priority: Annotated[int, msgspec.Meta(ge=-1000, le=1000)] = 0
    # The share of each worker's KV cache that it may have retained. None: an equal part of a
    # quarter.
    cache_retention_share: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    # The names that it may send as `model`. None: all of them.
    models: tuple[str, ...] | None = None

    @property
    def key_digests(self) -> tuple[str, ...]:
        given = self.api_key_sha256
        return (given,) if isinstance(given, str) else given
