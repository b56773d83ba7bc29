"""The `deploy` section of the configuration file."""

from protocol.settings import Settings


class DeploySettings(Settings, frozen=True):
    pass
