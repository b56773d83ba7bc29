"""The `autoscaling` section of the configuration file."""

from protocol.settings import PositiveFloat, Settings


class AutoscalingSettings(Settings, frozen=True):
    max_gpus: PositiveFloat | None = None
    downscale_delay_s: PositiveFloat = 120
