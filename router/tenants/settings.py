"""The `tenants` section of the configuration file."""

from protocol.settings import Settings


class TenantSettings(Settings, frozen=True):
    name: str
    api_key_env: str
    admin: bool = False
