"""The `tenants` section of the configuration file."""

from typing import Annotated

import msgspec

from protocol.settings import PositiveInt, Settings


class TenantSettings(Settings, frozen=True):
    name: str
    # Holds the key, or several with commas between them while one replaces another.
    api_key_env: str
    admin: bool = False
    # Tenants that name the same group share a prefix cache, so they can detect each other's
    # prompts.
    cache_group: str | None = None
    # Each router enforces both limits separately.
    tokens_per_minute: PositiveInt | None = None
    max_concurrent_requests: PositiveInt | None = None
    # Higher goes first.
    priority: Annotated[int, msgspec.Meta(ge=-1000, le=1000)] = 0
