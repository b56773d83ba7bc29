"""The `router` section of the configuration file, and what a router is built from."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from protocol.model import ModelSource
from protocol.settings import PositiveInt, Settings
from router.api.settings import ApiSettings
from router.tenants.settings import TenantSettings

Policy = Literal["kv", "round_robin", "least_loaded"]
Split = Literal["always", "never"]


class RouterSettings(Settings, frozen=True):
    min_replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    host: Annotated[str, msgspec.Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 8000
    policy: Policy = "kv"
    split: Split = "always"


@dataclass(frozen=True)
class RouterSpec:
    model: ModelSource
    served_name: str
    # The longest that any pool is configured for.
    max_context_tokens: int
    block_tokens: int
    settings: RouterSettings
    api: ApiSettings = ApiSettings()  # noqa: RUF009 (frozen)
    tenants: tuple[TenantSettings, ...] = ()
