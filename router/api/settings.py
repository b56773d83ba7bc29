"""The `api` section of the configuration file."""

from protocol.settings import Settings


class ApiSettings(Settings, frozen=True):
    pass
