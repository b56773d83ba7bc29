"""The `telemetry` section of the configuration file."""

from protocol.settings import Settings


class TelemetrySettings(Settings, frozen=True):
    pass
